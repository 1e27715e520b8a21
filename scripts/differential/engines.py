"""One long-lived connection to each engine, which gives rows or a failure for any statement."""

import abc
import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psycopg
from psycopg import pq

from .values import Kind, Rows


@dataclass(frozen=True)
class Failure:
    """An error. A `fault` is a crash, a panic or a hang, which no statement may cause."""

    message: str
    sqlstate: str = ""
    fault: bool = False

    def __str__(self) -> str:
        return f"{'FAULT' if self.fault else 'ERROR'} {self.message}"


Answer = Rows | Failure


class Engine(abc.ABC):
    """After a crash or a hang it starts again, and repeats what `prepare` last ran."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._prepared: list[str] = []
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prepare(self, statements: Iterable[str]) -> None:
        """Runs statements that must succeed, such as those that make tables."""
        statements, self._prepared = list(statements), []
        for sql in statements:
            if isinstance(answer := self.run(sql), Failure):
                raise SetupError(answer, f"{type(self).__name__}, in {sql[:2000]}")
        self._prepared = statements

    def run(self, sql: str) -> Answer:
        """The answer to one statement."""
        try:
            return self._run(sql)
        except EngineLost as lost:
            self._stop()
            self._start()
            self.prepare(self._prepared)
            return Failure(str(lost), fault=True)

    def close(self) -> None:
        self._stop()

    @abc.abstractmethod
    def _start(self) -> None: ...

    @abc.abstractmethod
    def _stop(self) -> None: ...

    @abc.abstractmethod
    def _run(self, sql: str) -> Answer: ...


class SetupError(Exception):
    """An engine did not start, or refused a statement that all others rely on."""

    def __init__(self, failure: Failure, place: str) -> None:
        super().__init__(f"{place}: {failure.message}")
        self.failure = failure


class EngineLost(Exception):
    """An engine crashed, or did not answer in time."""


_KIND_OF_OID = {
    16: Kind.BOOLEAN,
    **dict.fromkeys((20, 21, 23, 1700), Kind.EXACT),
    700: Kind.REAL,
    701: Kind.DOUBLE,
    1082: Kind.DATE,
    1083: Kind.TIME,
    **dict.fromkeys((1114, 1184), Kind.TIMESTAMP),
    1186: Kind.INTERVAL,
}


def _ask(connection: pq.abc.PGconn, sql: str, timeout_seconds: float) -> Answer:
    """Speaks through libpq itself, which leaves values as text and allows a deadline."""
    deadline = time.monotonic() + timeout_seconds
    last = None
    try:
        connection.send_query(sql.encode())
        while connection.flush():
            select.select([], [connection.socket], [])
        while True:
            while connection.is_busy():
                left = max(0.0, deadline - time.monotonic())
                if not select.select([connection.socket], [], [], left)[0]:
                    raise EngineLost(f"no answer in {timeout_seconds:g} seconds")
                connection.consume_input()
            if (result := connection.get_result()) is None:
                break
            last = result
    except psycopg.OperationalError as error:
        raise EngineLost("the connection was lost") from error
    if last is None or connection.status == pq.ConnStatus.BAD:
        raise EngineLost("the connection was lost")
    if last.status == pq.ExecStatus.FATAL_ERROR:
        message = last.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b""
        sqlstate = last.error_field(pq.DiagnosticField.SQLSTATE) or b""
        return Failure(message.decode(), sqlstate.decode())
    columns, cell = range(last.nfields), last.get_value
    return Rows(
        tuple(_KIND_OF_OID.get(last.ftype(c), Kind.TEXT) for c in columns),
        [
            tuple([None if (v := cell(r, c)) is None else v.decode() for c in columns])
            for r in range(last.ntuples)
        ],
    )


class Postgres(Engine):
    """Works in a schema of its own, which it drops at the end."""

    def __init__(self, address: str, timeout_seconds: float = 20) -> None:
        self._address = address
        super().__init__(timeout_seconds)

    def _start(self) -> None:
        self._schema = f"differential_{uuid.uuid4().hex}"
        self._connection = psycopg.connect(self._address, autocommit=True)
        self._connection.execute(
            f"CREATE SCHEMA {self._schema}; SET search_path = {self._schema};"
            "SET jit = off; SET TIME ZONE 'UTC'; SET client_min_messages = error;"
            f"SET statement_timeout = {int(self.timeout_seconds * 1000)}"
        )

    def _stop(self) -> None:
        self._connection.close()
        with psycopg.connect(self._address, autocommit=True) as connection:
            connection.execute(f"DROP SCHEMA {self._schema} CASCADE")

    def _run(self, sql: str) -> Answer:
        return _ask(self._connection.pgconn, sql, self.timeout_seconds * 2)


class Manylane(Engine):
    """Drives `manylane serve` on loopback. Statements may use the files in `folder`."""

    def __init__(
        self, program: str, device: str = "cpu", timeout_seconds: float = 60
    ) -> None:
        self._program = os.path.abspath(program) if os.sep in program else program
        self._device = device
        self._home = tempfile.TemporaryDirectory(prefix="manylane-differential-")
        self.folder = Path(self._home.name)
        super().__init__(timeout_seconds)

    def close(self) -> None:
        super().close()
        self._home.cleanup()

    def _start(self) -> None:
        flags = ["--device", self._device, "--threads", "16", "--memory", "2GB"]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [self._program, "serve", "--pg", "0", "--allow-dir", ".", *flags],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        self._log = (self.folder / "log").open(errors="replace")
        text = ""
        while '"listening"' not in text or not text.endswith("\n"):
            ended = self.process.poll() is not None
            text += self._log.read()
            if ended:
                raise SetupError(Failure(text), f"{self._program} did not start")
            time.sleep(0.02)
        line = next(line for line in text.splitlines() if '"listening"' in line)
        host, port = json.loads(line)["pg"].split(":")
        self._connection = psycopg.connect(
            host=host, port=port, user="differential", autocommit=True
        )

    def _stop(self) -> None:
        self._connection.close()
        self.process.kill()
        self.process.wait()
        self._log.close()

    def _run(self, sql: str) -> Answer:
        try:
            answer = _ask(self._connection.pgconn, sql, self.timeout_seconds)
        except EngineLost as lost:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            lines = self._log.read().splitlines()
            cause = " ".join(line for line in lines if '"level":"INFO"' not in line)
            raise EngineLost(f"{lost} {cause[-300:]}".strip()) from lost
        if isinstance(answer, Failure):
            for line in self._log.read().splitlines():
                if '"message":"fault"' in line:
                    return Failure(json.loads(line)["error"], fault=True)
        return answer


_KIND_OF_DUCKDB_TYPE = {
    "boolean": Kind.BOOLEAN,
    **{
        sign + name: Kind.EXACT
        for sign in ("", "u")
        for name in ("tinyint", "smallint", "integer", "bigint", "hugeint")
    },
    "decimal": Kind.EXACT,
    "bignum": Kind.EXACT,
    "float": Kind.REAL,
    "double": Kind.DOUBLE,
    "date": Kind.DATE,
    "time": Kind.TIME,
    "timestamp": Kind.TIMESTAMP,
    "timestamp with time zone": Kind.TIMESTAMP,
    "interval": Kind.INTERVAL,
}


class DuckDB(Engine):
    """Runs on one thread."""

    def __init__(self, timeout_seconds: float = 20) -> None:
        super().__init__(timeout_seconds)

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("duckdb_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def _stop(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _run(self, sql: str) -> Answer:
        statements, answers = self._process.stdin, self._process.stdout
        assert statements and answers
        with contextlib.suppress(BrokenPipeError):
            statements.write(json.dumps(sql).encode() + b"\n")
            statements.flush()
        if not select.select([answers], [], [], self.timeout_seconds)[0]:
            raise EngineLost(f"no answer in {self.timeout_seconds:g} seconds")
        if not (line := answers.readline()):
            raise EngineLost("the process ended")
        answer = json.loads(line)
        if answer.get("is_fatal"):
            raise EngineLost(answer["error"])
        if "error" in answer:
            return Failure(answer["error"])
        kinds = [_KIND_OF_DUCKDB_TYPE.get(name, Kind.TEXT) for name in answer["types"]]
        return Rows(tuple(kinds), [tuple(row) for row in answer["rows"]])
