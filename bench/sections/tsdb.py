"""Writes and queries of time series beside VictoriaMetrics, with their size and a restart.

Every series has a point each ten seconds, with two decimals. Four clients send them in the order of their times, from
files that were made before. A write is timed until all points can be queried. The two servers' answers must agree.
"""

import http.client
import json
import math
import os
import socket
import subprocess
import tempfile
import time
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from harness import BenchError
from harness.peers import connect_duckdb
from harness.processes import (
    background,
    cpu_seconds,
    free_ports,
    resident_mb,
    wait_until,
)
from harness.program import time_call
from harness.results import Result
from harness.tables import RATIO, Cell, Table

from . import Setup

CLIENTS = 4
SERIES = 10_000
BODY_BYTES = 1 << 20
# Five seconds past the hour, since the two differ on which end of a bucket belongs to it.
START = (int(time.time()) // 86400 - 30) * 86400 + 5
LINES = {
    "telnet": "'put cpu ' || time || ' ' || value || ' dc=d' || host % 10 || ' host=web' || host",
    "http": """'{"metric":"cpu","timestamp":' || time || ',"value":' || value
        || ',"tags":{"dc":"d' || host % 10 || '","host":"web' || host || '"}},'""",
}
# As OpenTSDB and as MetricsQL have it, and the seconds of a bucket.
QUERIES = {
    "Hourly average by a tag of 10 values": (
        "avg:1h-avg:cpu{dc=*}",
        "avg by (dc) (avg_over_time(cpu[1h]))",
        3600,
    ),
    "Hourly maximum of each series": (
        "max:1h-max:cpu{host=*}",
        "max by (host) (max_over_time(cpu[1h]))",
        3600,
    ),
    "One series by minute": (
        "avg:1m-avg:cpu{host=web7}",
        'avg(avg_over_time(cpu{host="web7"}[1m]))',
        60,
    ),
}
HOURLY = next(iter(QUERIES))


def get(port: int, path: str) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("GET", path)
        answer = link.getresponse()
        body = answer.read()
    if answer.status != 200:
        raise BenchError(f"{path} got the status {answer.status}: {body[:500]!r}")
    return body


class Server(ABC):
    """A server on a folder, with the figures and the answers that it has given."""

    def __init__(self, folder: Path, end: int) -> None:
        self.folder, self.end = folder, end
        self.port, self.http = 0, 0
        self.figures: dict[str, float] = {}
        self.answers: list[tuple[str, list[float]]] = []

    @abstractmethod
    def command(self) -> list[str]: ...

    @abstractmethod
    def ask(self, query: str) -> bytes: ...

    @abstractmethod
    def values(self, answer: bytes) -> list[float]: ...

    @abstractmethod
    def flush(self, count: int, process: subprocess.Popen[str]) -> None:
        """Returns once queries see the `count` points that it has taken in."""

    @contextmanager
    def running(self, *flags: str) -> Iterator[subprocess.Popen[str]]:
        self.port, self.http = free_ports(2)
        with background(
            [*self.command(), *flags], stderr=subprocess.DEVNULL
        ) as process:
            wait_until(self.listens, process)
            yield process

    def listens(self) -> bool:
        try:
            get(self.http, "/health")
        except ConnectionError:
            return False
        return True

    def note_answer(self, query: str, answer: bytes) -> None:
        self.answers.append((query, sorted(self.values(answer))))

    def time_query(self, query: str, runs: int) -> float:
        ms, answer = time_call(partial(self.ask, query), runs)
        self.note_answer(query, answer)
        return ms

    def time_restart(self) -> tuple[float, float]:
        """The milliseconds until it listens, and until it has answered a query."""
        start = time.perf_counter()
        with self.running() as process:
            listens = time.perf_counter()
            answer = self.ask(HOURLY)
            answers = time.perf_counter()
            self.note_answer(HOURLY, answer)
            wait_until_idle(process)
        return 1000 * (listens - start), 1000 * (answers - start)


class Manylane(Server):
    def __init__(self, program: Path, folder: Path, end: int) -> None:
        super().__init__(folder, end)
        self.program = program

    def command(self) -> list[str]:
        addresses = [f"--tsdb=127.0.0.1:{self.port}", f"--http=127.0.0.1:{self.http}"]
        return [
            str(self.program),
            "serve",
            "--device=cpu",
            *addresses,
            f"--data={self.folder}",
        ]

    def ask(self, query: str) -> bytes:
        span = {"start": START - 5, "end": self.end, "m": QUERIES[query][0]}
        return get(self.port, "/api/query?" + urllib.parse.urlencode(span))

    def values(self, answer: bytes) -> list[float]:
        return [
            value for group in json.loads(answer) for value in group["dps"].values()
        ]

    def flush(self, count: int, process: subprocess.Popen[str]) -> None:
        wait_until(lambda: self.points() >= count, process)

    def points(self) -> float:
        lines = get(self.http, "/metrics").decode().splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith("manylane_tsdb_points_total")
        )


class VictoriaMetrics(Server):
    def command(self) -> list[str]:
        return [
            "victoria-metrics",
            f"-opentsdbListenAddr=127.0.0.1:{self.port}",
            f"-httpListenAddr=127.0.0.1:{self.http}",
            f"-storageDataPath={self.folder}",
            "-retentionPeriod=12",
            "-search.disableCache",
            "-loggerLevel=ERROR",
        ]

    def ask(self, query: str) -> bytes:
        _, text, step = QUERIES[query]
        span = {
            "query": text,
            "start": START - 5 + step,
            "end": self.end + step,
            "step": step,
            "nocache": 1,
        }
        return get(self.http, "/api/v1/query_range?" + urllib.parse.urlencode(span))

    def values(self, answer: bytes) -> list[float]:
        groups = json.loads(answer)["data"]["result"]
        return [float(value) for group in groups for _, value in group["values"]]

    def flush(self, count: int, process: subprocess.Popen[str]) -> None:
        # It caches /metrics for a second, so waiting for a counter would add up to that to its time.
        get(self.http, "/internal/force_flush")


def wait_until_idle(process: subprocess.Popen[str]) -> None:
    """Both servers go on sealing or merging files after a write."""

    def is_idle() -> bool:
        before = cpu_seconds(process.pid)
        time.sleep(1)
        return cpu_seconds(process.pid) - before < 0.05

    wait_until(is_idle, process)


def make_files(folder: Path, protocol: str, steps: int) -> list[Path]:
    paths, share = (
        [folder / f"{protocol}{client}" for client in range(CLIENTS)],
        SERIES // CLIENTS,
    )
    for client, path in enumerate(paths):
        rows = f"""SELECT range % {share} + {client * share} AS host, {START} + range // {share} * 10 AS time,
            (50 + 30 * sin(time / 5000 + host) + hash(time, host) % 1000 / 100)::DECIMAL(5, 2) AS value FROM range({share * steps})"""
        connect_duckdb().sql(
            f"COPY (SELECT {LINES[protocol]} FROM ({rows})) TO '{path}' (FORMAT csv, HEADER false, QUOTE '', ESCAPE '', SEP '|')"
        )
    return paths


def send(protocol: str, port: int, path: Path) -> None:
    with (
        path.open("rb") as file,
        closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        link.connect()
        if protocol == "telnet":
            link.sock.sendfile(file)
            # A server closes its side once it has taken in every line.
            link.sock.shutdown(socket.SHUT_WR)
            if complaint := link.sock.recv(500):
                raise BenchError(f"a write got the answer {complaint!r}")
            return
        while points := file.read(BODY_BYTES) + file.readline():
            link.request("POST", "/api/put", b"[%b]" % points[:-2])
            answer = link.getresponse()
            if (answer.status, answer.read()) != (204, b""):
                raise BenchError(f"a write got the status {answer.status}")


def write(
    server: Server,
    process: subprocess.Popen[str],
    protocol: str,
    paths: list[Path],
    count: int,
) -> None:
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(partial(send, protocol, server.port), paths))
    server.flush(count, process)
    server.figures[protocol] = count / (time.perf_counter() - start) / 1e6
    wait_until_idle(process)


def measure_telnet(server: Server, paths: list[Path], count: int, runs: int) -> None:
    """The write, and everything that does not depend on the protocol."""
    figures = server.figures
    with server.running() as process:
        write(server, process, "telnet", paths, count)
        figures |= {query: server.time_query(query, runs) for query in QUERIES}
        figures["memory"] = resident_mb(process.pid) * 1e6 / count
        if isinstance(server, Manylane):
            process.kill()
    if isinstance(server, Manylane):
        _, figures["killed"] = server.time_restart()
        with server.running("--tsdb-memory=1KB"):
            figures["files"] = server.time_query(HOURLY, runs)
    else:
        figures["files"] = figures[HOURLY]
    figures["listens"], figures["answers"] = server.time_restart()
    figures["disk"] = (
        sum(path.stat().st_size for path in server.folder.rglob("*")) / count
    )


def check(ours: Server, theirs: Server) -> None:
    expected = dict(theirs.answers)
    for query, got in ours.answers:
        want = expected[query]
        if len(got) != len(want) or not all(
            map(partial(math.isclose, rel_tol=1e-9), got, want)
        ):
            raise BenchError(f"{query}: manylane's answer is not VictoriaMetrics'")


def tabulate(ours: dict[str, float], theirs: dict[str, float]) -> Table:
    rates = {
        "telnet": "Telnet, million points a second",
        "http": "HTTP, million points a second",
    }
    costs = {
        **{query: query for query in QUERIES},
        "files": "The hourly average, with no file held in memory",
        "disk": "Bytes a point on disk",
        "memory": "Bytes a point in memory, for the whole process",
        "listens": "From a start until it listens",
        "answers": "From a start until it has answered the hourly average",
    }
    rows: list[list[Cell]] = [
        [name, ours[key], theirs[key], ours[key] / theirs[key]]
        for key, name in rates.items()
    ]
    rows += [
        [name, ours[key], theirs[key], theirs[key] / ours[key]]
        for key, name in costs.items()
    ]
    rows.append(["The same after `kill -9`", ours["killed"], None, None])
    return Table(["Measure", "manylane", "VictoriaMetrics", RATIO], rows)


def measure(setup: Setup) -> Result:
    steps = max(setup.rows // SERIES, 1)
    count, end = SERIES * steps, START + 10 * (steps - 1)
    ours: dict[str, float] = {}
    theirs: dict[str, float] = {}
    for protocol in LINES:
        with tempfile.TemporaryDirectory() as name:
            paths = make_files(Path(name), protocol, steps)
            os.sync()
            servers = (
                Manylane(setup.program, Path(name, "ours"), end),
                VictoriaMetrics(Path(name, "theirs"), end),
            )
            for server, figures in zip(servers, (ours, theirs), strict=True):
                if protocol == "telnet":
                    measure_telnet(server, paths, count, 2 * setup.runs)
                else:
                    with server.running() as process:
                        write(server, process, protocol, paths, count)
                        server.note_answer(HOURLY, server.ask(HOURLY))
                figures |= server.figures
            check(*servers)
    method = f"{count:,} points of {SERIES:,} series. One write and one start, and the best of {2 * setup.runs} for a query."
    return Result({"tsdb": tabulate(ours, theirs)}, method)
