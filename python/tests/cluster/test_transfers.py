"""A connection between executors that breaks while rows are on their way."""

import socket
import threading
import time
from contextlib import suppress

import pytest

# The executor listens on 127.0.0.1, and the others reach it through a relay here.
RELAY = "127.0.0.2"


def background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def chunks(source):
    return iter(lambda: source.recv(65536), b"")


def frames(source, cut):
    """Those of HTTP/2, up to the first of all that has data: the answer has then begun, but has no schema yet."""
    with source.makefile("rb") as stream:
        while head := stream.read(9):
            if head[3] == 0 and not cut.is_set():
                cut.set()
                time.sleep(0.3)
                return
            yield head + stream.read(int.from_bytes(head[:3], "big"))


def pump(parts, sink):
    with suppress(OSError):
        for part in parts:
            sink.sendall(part)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    sink.close()


def relay(listener, read_answers):
    port = listener.getsockname()[1]
    while True:
        try:
            near, _ = listener.accept()
        except OSError:
            return
        try:
            far = socket.create_connection(("127.0.0.1", port))
        except OSError:
            near.close()
            continue
        background(pump, chunks(near), far)
        background(pump, read_answers(far), near)


def two_listeners():
    """On neighbouring ports that an executor can have too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe, suppress(OSError):
            port = probe.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return [socket.create_server((RELAY, at)) for at in (port, port + 1)]


@pytest.mark.filterwarnings("ignore:.*; the query runs again")
def test_a_query_outlives_a_transfer_that_breaks_off(bare):
    first, second = two_listeners()
    cut = threading.Event()
    with first, second:
        background(relay, first, lambda source: frames(source, cut))
        background(relay, second, chunks)
        bind = f"--bind=127.0.0.1:{first.getsockname()[1]}"
        bare.add("--device=cpu", "--threads=1", bind, f"--advertise={RELAY}")
        bare.add("--device=cpu", "--threads=1")
        sql = "SELECT count(*) AS n FROM (SELECT value * 3 AS k FROM range(1000000) GROUP BY k)"
        with bare.connect() as remote:
            assert remote.sql(sql).to_arrow().to_pylist() == [{"n": 1_000_000}]
    assert cut.is_set()
