//! What is particular to the file store.

use std::fs::{self, File};
use std::time::Duration;

use c10d_store::{FileStore, Store};
use c10d_testkit::Job;

#[test]
fn a_record_cut_at_any_byte_is_ignored_and_then_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let (whole, cut) = (directory.path().join("whole"), directory.path().join("cut"));
    let store = FileStore::open(&whole).unwrap();
    store.set("kept", b"yes").unwrap();
    let kept = fs::read(&whole).unwrap().len();
    store.set("torn", b"a value that never got to its end").unwrap();
    let bytes = fs::read(&whole).unwrap();
    for len in 0..bytes.len() {
        fs::write(&cut, &bytes[..len]).unwrap();
        FileStore::open(&cut).unwrap().set("next", b"1").unwrap();
        let expected = [(len >= kept).then(|| b"yes".to_vec()), None, Some(b"1".to_vec())];
        let values = FileStore::open(&cut).unwrap().multi_get(&["kept", "torn", "next"]).unwrap();
        assert_eq!(values, expected, "{len}");
    }
}

#[test]
fn a_writer_killed_in_mid_record_harms_nobody() {
    // The kernel ends rank 1 when its write crosses the size limit, with the file locked.
    Job::new(2).expendable(1).wrap(1, &["prlimit", "--fsize=100000", "--core=0"]).run(|rank| {
        let path = rank.directory().join("store");
        let store = FileStore::open(&path).unwrap();
        store.add("arrived", 1).unwrap();
        rank.meet("open", 0..2);
        if rank.rank == 1 {
            store.set("large", &vec![7; 1 << 20]).unwrap();
        }
        while fs::metadata(&path).unwrap().len() < 100_000 {
            std::thread::sleep(Duration::from_millis(2));
        }
        assert_eq!(store.get("large").unwrap(), None);
        assert_eq!(store.add("arrived", 1).unwrap(), 3);
        assert!(fs::metadata(&path).unwrap().len() < 1000);
    });
}

#[test]
fn processes_count_without_losing_an_update() {
    Job::new(4).run(|rank| {
        let store = FileStore::open(rank.directory().join("store")).unwrap();
        for _ in 0..200 {
            store.add("n", 1).unwrap();
        }
        assert!(store.barrier("done", 4, Duration::MAX).unwrap());
        assert_eq!(store.get("n").unwrap().unwrap(), b"800");
    });
}

#[test]
fn any_other_file_is_refused_and_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("precious");
    let others: [&[u8]; 7] = [
        b"1\n",
        b"\x05\0\0\0",
        b"a,b\r\n1,2\r\n",
        b"\xef\xbb\xbf{}",
        &[0; 64],
        b"\x05\0\0\0hello",
        b"\x89PNG\r\n\x1a\n",
    ];
    for contents in others {
        fs::write(&path, contents).unwrap();
        let error = FileStore::open(&path).unwrap_err().to_string();
        assert!(error.contains("precious: it holds something else"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), contents);
    }
    for path in [directory.path(), &directory.path().join("no/such"), "/dev/null".as_ref()] {
        let error = FileStore::open(path).unwrap_err().to_string();
        assert!(error.contains(path.to_str().unwrap()), "{error}");
    }
}

#[test]
fn the_last_worker_removes_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    let open = || FileStore::open(&path).unwrap().remove_after(3);
    drop(open());
    let (second, third) = (open(), open());
    drop(second);
    assert!(path.exists());
    drop(third);
    assert!(!path.exists());
}

#[test]
fn a_file_that_is_removed_or_emptied_starts_afresh() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    let store = FileStore::open(&path).unwrap();
    for clear in [|path| fs::remove_file(path), |path| File::create(path).map(drop)] {
        store.set("old", &[0; 100]).unwrap();
        store.set("older", &[0; 100]).unwrap();
        clear(&path).unwrap();
        FileStore::open(&path).unwrap().set("new", b"").unwrap();
        assert_eq!(store.keys().unwrap(), ["new"]);
    }
}

/// These bytes are what the first release wrote, and must open in every later one.
#[test]
fn the_format_of_the_first_release_is_still_written_and_read() {
    let records: [(&str, &str); 8] = [
        ("refcount/", "1"),
        ("/a", "1"),
        ("/b", "2"),
        ("-/a", ""),
        (">/q", "x"),
        (">/q", "y"),
        ("</q", ""),
        ("/b", "23"),
    ];
    let field = |text: &str| [&(text.len() as u32).to_ne_bytes()[..], text.as_bytes()].concat();
    let bytes: Vec<u8> =
        records.iter().flat_map(|(key, value)| [field(key), field(value)].concat()).collect();

    let directory = tempfile::tempdir().unwrap();
    let (written, read) = (directory.path().join("written"), directory.path().join("read"));
    let store = FileStore::open(&written).unwrap();
    store.multi_set(&[("a", b"1"), ("b", b"2")]).unwrap();
    store.delete("a").unwrap();
    store.queue_push("q", b"x").unwrap();
    store.queue_push("q", b"y").unwrap();
    store.queue_pop("q", Duration::ZERO).unwrap();
    store.append("b", b"3").unwrap();
    assert_eq!(fs::read(written).unwrap(), bytes);

    fs::write(&read, bytes).unwrap();
    let store = FileStore::open(read).unwrap();
    assert_eq!(store.multi_get(&["a", "b"]).unwrap(), [None, Some(b"23".to_vec())]);
    assert_eq!(store.queue_pop("q", Duration::ZERO).unwrap().unwrap(), b"y");
}

/// Release 0.1.0 wrote this file, on a little-endian machine. It must never be regenerated.
#[test]
fn a_file_of_the_first_release_opens_whole() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    fs::write(&path, include_bytes!("../files/0.1.0.store")).unwrap();
    let store = FileStore::open(&path).unwrap();

    let every_byte: Vec<u8> = (0..=255).collect();
    let expected: [(&str, &[u8]); 7] = [
        ("bytes", &every_byte),
        ("count", b"-2"),
        ("empty", b""),
        ("leader", b"3"),
        ("log", b"ab"),
        ("nested/schlüssel", "größe".as_bytes()),
        ("text", b"second"),
    ];
    let mut keys = store.keys().unwrap();
    keys.sort();
    assert_eq!(keys, expected.map(|(key, _)| key));
    for (key, value) in expected {
        assert_eq!(store.get(key).unwrap().unwrap(), value, "{key}");
    }
    let pop = || store.queue_pop("tasks", Duration::ZERO).unwrap();
    assert_eq!([pop(), pop(), pop()], [Some(b"two".to_vec()), Some(b"three".to_vec()), None]);
    assert_eq!(store.add("count", 3).unwrap(), 1);
}
