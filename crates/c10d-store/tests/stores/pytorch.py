"""PyTorch's side of pytorch.rs."""

import sys
from datetime import timedelta

import torch.distributed as dist

TIMEOUT = timedelta(seconds=60)
MOMENT = timedelta(milliseconds=50)


def fails(call):
    try:
        call()
    except RuntimeError:
        return True
    return False


def converse(store):
    store.wait(["rust/ready"])
    assert store.get("rust/bytes") == b"\x00\xff"
    assert not store.check(["rust/deleted"])
    assert store.add("count", 2) == -3
    store.append("text", "b")
    store.multi_set(["m/1", "m/2"], ["1", ""])
    assert store.multi_get(["text", "m/2"]) == [b"ab", b""]
    assert store.compare_set("absent", "x", "y") == b"x"
    assert store.compare_set("text", "x", "y") == b"ab"
    assert store.compare_set("owner", "", "torch") == b"torch"
    assert store.delete_key("rust/bytes")
    assert fails(lambda: store.wait(["never"], MOMENT))
    assert dist.PrefixStore("job", store).get("k") == b"prefixed"
    assert {"count", "text", "m/1", "job/k"} <= set(store.list_keys())


def client(port):
    store = dist.TCPStore("127.0.0.1", int(port), timeout=TIMEOUT)
    converse(store)
    assert store.num_keys() == len(store.list_keys()) + 1
    assert store.queue_len("jobs") == 1
    assert store.clone().queue_pop("jobs") == b"from rust"
    assert fails(lambda: store.queue_pop("jobs", block=False))
    store.queue_push("results", "from torch")
    assert fails(lambda: store.barrier("lonely", 2, MOMENT))
    store.barrier("end", 2)


def file(path):
    store = dist.FileStore(path, 2)
    store.set_timeout(TIMEOUT)
    converse(store)
    for _ in range(300):
        store.add("contended", 1)
    store.barrier("end", 2)


def server():
    store = dist.TCPStore("127.0.0.1", 0, 2, True, TIMEOUT, wait_for_workers=False)
    print(store.port, flush=True)
    sys.stdin.read()


def counting_server(port):
    dist.TCPStore("127.0.0.1", int(port), 2, True, TIMEOUT)


globals()[sys.argv[1]](*sys.argv[2:])
