"""One long-lived connection to each engine, which gives rows or a failure for any statement."""

import abc
import contextlib
import json
import os
import select
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import duckdb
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
        self._prepared = list(statements)
        for sql in self._prepared:
            if isinstance(answer := self._run(sql), Failure):
                raise SetupError(f"{type(self).__name__}: {answer}, in {sql[:2000]}")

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
        flags = ["--device", self._device, "--threads", "2", "--memory", "2GB"]
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [self._program, "serve", "--pg", "0", "--allow-dir", ".", *flags],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        self._log = (self.folder / "log").open(errors="replace")
        text = ""
        while '"listening"' not in text or not text.endswith("\n"):
            ended = self._process.poll() is not None
            text += self._log.read()
            if ended:
                raise SetupError(f"{self._program} did not start: {text}")
            time.sleep(0.02)
        line = next(line for line in text.splitlines() if '"listening"' in line)
        host, port = json.loads(line)["pg"].split(":")
        self._connection = psycopg.connect(
            host=host, port=port, user="differential", autocommit=True
        )

    def _stop(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _run(self, sql: str) -> Answer:
        try:
            answer = _ask(self._connection.pgconn, sql, self.timeout_seconds)
        except EngineLost as lost:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            last_words = " ".join(self._log.read().split())[-300:]
            raise EngineLost(f"{lost} {last_words}") from lost
        if isinstance(answer, Failure):
            logged = self._log.read()
            if '"message":"fault"' in logged or "panicked" in logged + answer.message:
                return Failure(answer.message, answer.sqlstate, fault=True)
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
    """Runs in this process, on one thread."""

    def __init__(self, timeout_seconds: float = 20) -> None:
        super().__init__(timeout_seconds)

    def _start(self) -> None:
        self._connection = duckdb.connect(
            config={
                "threads": 1,
                "memory_limit": "1GB",
                "temp_directory": "",
                "autoinstall_known_extensions": False,
            }
        )
        self._connection.execute("SET TIME ZONE 'UTC'")

    def _stop(self) -> None:
        self._connection.close()

    def _run(self, sql: str) -> Answer:
        alarm = threading.Timer(self.timeout_seconds, self._connection.interrupt)
        alarm.start()
        try:
            relation = self._connection.sql(sql)
            if relation is None:
                return Rows((), [])
            kinds = [_KIND_OF_DUCKDB_TYPE.get(t.id, Kind.TEXT) for t in relation.types]
            as_text = ", ".join(f"#{n + 1}::VARCHAR" for n in range(len(kinds)))
            return Rows(tuple(kinds), relation.project(as_text).fetchall())
        except (duckdb.FatalException, duckdb.InternalException) as error:
            raise EngineLost(str(error).partition("\n")[0]) from error
        except duckdb.Error as error:
            return Failure(str(error).partition("\n")[0])
        finally:
            alarm.cancel()
