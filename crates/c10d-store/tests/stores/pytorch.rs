//! Against real PyTorch, whose side is `pytorch.py`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use c10d_store::{FileStore, PrefixStore, Store, TcpStore, TcpStoreOptions};
use c10d_testkit::{Job, python};

use crate::conformance;
use crate::proxy::{Cut, Proxy};

const TIMEOUT: Duration = Duration::from_secs(90);

fn start(python: &str, words: &[&str]) -> Child {
    let mut command = Command::new(python);
    command.args(["-c", include_str!("pytorch.py")]).args(words);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

/// The port that the script's `server` prints.
fn port(server: &mut Child) -> u16 {
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next();
    line.unwrap().unwrap().parse().unwrap()
}

/// Writes what `converse` in the script expects to find, and checks what the script writes.
fn converse(store: Arc<dyn Store>) {
    store.multi_set(&[("rust/bytes", b"\0\xff"), ("rust/deleted", b"1"), ("text", b"a")]).unwrap();
    store.delete("rust/deleted").unwrap();
    store.add("count", -5).unwrap();
    store.queue_push("jobs", b"from rust").unwrap();
    PrefixStore::new("job", store.clone()).set("k", b"prefixed").unwrap();
    store.set("rust/ready", b"").unwrap();

    assert!(store.wait(&["owner"], TIMEOUT).unwrap());
    for _ in 0..300 {
        store.add("contended", 1).unwrap();
    }
    assert!(store.barrier("end", 2, TIMEOUT).unwrap());
    let values =
        store.multi_get(&["count", "text", "m/1", "m/2", "owner", "absent", "rust/bytes"]).unwrap();
    let expected = [Some("-3"), Some("ab"), Some("1"), Some(""), Some("torch"), None, None];
    assert_eq!(values, expected.map(|value| value.map(Vec::from)));
}

#[test]
fn pytorchs_client_uses_our_server() {
    let Some(python) = python() else { return };
    let (server, store) = conformance::tcp(&TcpStoreOptions::default());
    let store = Arc::new(store);
    let port = server.local_addr().port().to_string();
    let mut torch = start(&python, &["client", &port]);
    converse(store.clone());
    assert_eq!(store.queue_pop("results", Duration::ZERO).unwrap().unwrap(), b"from torch");
    assert!(torch.wait().unwrap().success());
}

#[test]
fn pytorchs_file_store_shares_a_file_with_ours() {
    let Some(python) = python() else { return };
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    let store = Arc::new(FileStore::open(&path).unwrap().remove_after(2));
    let mut torch = start(&python, &["file", path.to_str().unwrap()]);
    converse(store.clone());
    assert!(torch.wait().unwrap().success());
    assert_eq!(store.get("contended").unwrap().unwrap(), b"600");
    drop(store);
    assert!(!path.exists());
}

/// In a network of its own, like the next test.
#[test]
fn our_client_dials_pytorchs_server_again_and_tells_it_from_another() {
    let Some(python) = python() else { return };
    Job::new(1).on_hosts(&[0]).run(|_| {
        let mut servers = [(); 2].map(|()| start(&python, &["server"]));
        let [first, second] =
            servers.each_mut().map(|server| ([127, 0, 0, 1], port(server)).into());
        let proxy = Proxy::to(first);
        let store = TcpStore::connect(proxy.address, &TcpStoreOptions::default()).unwrap();
        proxy.reset();
        assert_eq!(store.add("n", 1).unwrap(), 1);

        proxy.plan(&[Cut::BeforeReply]);
        let error = store.add("n", 1).unwrap_err().to_string();
        assert!(error.contains("may or may not have run"), "{error}");
        assert_eq!(store.get("n").unwrap().unwrap(), b"2");

        proxy.redirect(second);
        proxy.reset();
        let error = store.get("n").unwrap_err().to_string();
        assert!(error.contains("another server has taken its place"), "{error}");
        for mut server in servers {
            assert!(server.wait().unwrap().success());
        }
    });
}

/// PyTorch's server listens on every address, so the test gets a network of its own.
#[test]
fn our_client_conforms_on_pytorchs_server_and_counts_as_a_worker() {
    let Some(python) = python() else { return };
    Job::new(1).on_hosts(&[0]).run(|_| {
        let options = TcpStoreOptions::default().timeout(TIMEOUT);
        let connect = |port| TcpStore::connect(("127.0.0.1", port), &options).unwrap();
        let mut torch = start(&python, &["server"]);
        let mut counting = start(&python, &["counting_server", "29500"]);
        conformance::check(&connect(port(&mut torch)));
        assert!(torch.wait().unwrap().success());

        let _worker = connect(29500);
        assert!(counting.wait().unwrap().success());
    });
}
