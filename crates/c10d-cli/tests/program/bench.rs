//! `c10d bench`.

use serde_json::Value;

use crate::support::*;

#[test]
fn bench_checks_every_collective_on_both_transports() {
    let collectives = [
        "all_reduce",
        "broadcast",
        "reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "gather",
        "scatter",
        "send_recv",
    ];
    let variants =
        ["-d float", "-d bf16 -o avg", "-d int8 -o prod", "-d half -o max -r 2", "-d u64 -o avg"];
    let cases =
        collectives.iter().flat_map(|collective| [(collective, "auto"), (collective, "tcp")]);
    for (index, (collective, transport)) in cases.enumerate() {
        let words = format!(
            "bench {collective} -n 3 -b 24 -e 96K -f 64 --iters 2 --json {}",
            variants[index % 5]
        );
        let (code, out, err) = run(c10d(&words).env("C10D_TRANSPORT", transport));
        assert_eq!(code, 0, "{words}: {err}");
        let report: Value = serde_json::from_str(&out).unwrap();
        let rows = report["results"].as_array().unwrap();
        assert_eq!(rows.iter().map(|row| &row["size"]).collect::<Vec<_>>(), [24, 1536, 98_304]);
        let timings: Vec<_> = rows
            .iter()
            .flat_map(|row| [&row["out_of_place"], &row["in_place"]])
            .filter(|timing| !timing.is_null())
            .collect();
        assert!(
            timings.len() >= 3
                && timings
                    .iter()
                    .all(|timing| timing["wrong"] == 0 && timing["busbw"].as_f64() > Some(0.0)),
            "{out}"
        );
    }
}

#[test]
fn bench_joins_the_launcher_it_runs_under() {
    let (code, out, _) = run(c10d("run -n 2 --")
        .arg(C10D)
        .args("bench all_reduce -b 1K -e 1K --iters 1".split(' ')));
    assert_eq!((code, out.lines().filter(|line| !line.starts_with('#')).count()), (0, 1));
    assert_has(&out, &["ranks: 2", "#wrong", "1024          256     float    sum"]);
}

#[test]
fn bench_times_one_form_alone() {
    for (words, present, absent) in [
        ("all_gather --only in-place", "in_place", "out_of_place"),
        ("ping_pong --only in-place", "out_of_place", "in_place"),
    ] {
        let out = succeed(&mut c10d(&format!("bench {words} -n 2 -b 4K -e 4K --iters 2 --json")));
        let row = &serde_json::from_str::<Value>(&out).unwrap()["results"][0];
        assert!(row[present]["wrong"] == 0 && row[absent].is_null(), "{out}");
    }
}

#[test]
fn bench_checks_shared_buffers() {
    for collective in ["all_reduce", "all_to_all"] {
        let out = succeed(&mut c10d(&format!(
            "bench {collective} -n 3 -b 96K -e 96K --iters 2 --shared"
        )));
        assert_has(&out, &["98304", "# Wrong elements    : 0"]);
    }
}

#[test]
fn tune_prints_settings_that_a_job_accepts() {
    let words = "tune all_reduce barrier -n 2 -b 16K -e 64K --threads 1,2";
    let (code, out, err) = run(c10d(words).env("C10D_REPRODUCIBLE", "1"));
    assert_eq!(code, 0, "{err}");
    assert_has(&err, &["number of threads", "all_reduce    16K", "all_reduce    64K", "barrier"]);
    let settings =
        out.lines().map(|line| line.strip_prefix("export ").unwrap().split_once('=').unwrap());
    assert!(settings.clone().map(|(name, _)| name).eq(["C10D_THREADS", "C10D_ALGORITHM"]));
    succeed(c10d("bench all_reduce -n 2 -b 8K -e 128K --iters 2").envs(settings));

    let (code, _, err) = run(&mut c10d("tune"));
    assert_eq!(code, 1);
    assert_has(&err, &["one rank has nothing to tune"]);
}

#[test]
#[cfg(feature = "nccl")]
fn bench_checks_device_buffers_and_times_nccl_beside_them() {
    let Some(stand_in) = c10d_testkit::StandIn::build() else { return };
    let bench = |words: &str| {
        let words = format!("bench {words} --device -b 4K -e 4K --iters 2");
        succeed(c10d(&words).envs(stand_in.variables()))
    };
    for collective in ["broadcast", "all_gather", "reduce_scatter", "scatter", "send_recv -d bf16"]
    {
        let out = bench(collective);
        assert!(out.contains("# Wrong elements    : 0") && !out.contains("overhead"), "{out}");
    }
    assert_has(
        &bench("all_reduce"),
        &["# Wrong elements    : 0", "NCCL (us)  overhead\n#       4096"],
    );
    let row = &serde_json::from_str::<Value>(&bench("all_reduce --json")).unwrap()["results"][0];
    assert!(row["in_place"]["nccl_time_us"].as_f64() > Some(0.0), "{row}");

    let (code, _, err) = run(&mut c10d("bench all_reduce --device"));
    assert_eq!(code, 1);
    assert_has(&err, &["--device needs C10D_BACKEND=nccl"]);
}
