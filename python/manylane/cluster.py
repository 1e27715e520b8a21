"""SQL on a cluster.

The `manylane-cluster` program does the work, as a child process that sends rows through a pipe.
So this package holds none of Ballista, and that program must be on `PATH` or be named.
"""

import contextlib
import json
import os
import subprocess
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from . import errors
from ._result import Rows

if TYPE_CHECKING:
    import pyarrow

__all__ = ["Connection", "Result", "connect", "local"]

_EXCEPTIONS: dict[str, type[errors.Error]] = {
    "Sql": errors.SQLError,
    "Option": errors.UsageError,
    "File": errors.FileError,
    "Data": errors.DataError,
    "Device": errors.DeviceError,
    "Memory": errors.OutOfMemoryError,
    "Cluster": errors.ClusterError,
}

# How long the program gets to cancel its query, and to end a local cluster.
_END_SECONDS = 10.0

Program = str | os.PathLike[str]


class Result(Rows):
    """The rows of a statement that has ended. A local connection can `register` them."""

    def __init__(self, table: "pyarrow.Table") -> None:
        self._table = table

    @property
    def columns(self) -> list[str]:
        """The names of the columns. A statement such as `COPY` has none."""
        return list(self._table.column_names)

    def _collect(self) -> "pyarrow.Table":
        return self._table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        return (
            f"<manylane.cluster.Result: {self._table.num_rows} rows of {self.columns}>"
        )


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    for pipe in (process.stdin, process.stdout):
        if pipe is not None:
            with contextlib.suppress(OSError):
                pipe.close()
    if os.getpid() == owner:
        try:
            process.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


class Connection:
    """Views, functions and settings on a cluster. It runs one statement at a time."""

    def __init__(
        self,
        program: Program | None,
        options: Mapping[str, object],
        command: Sequence[str],
    ) -> None:
        given = [
            f"--{name}={value}" for name, value in options.items() if value is not None
        ]
        program = program or "manylane-cluster"
        try:
            # In a session of its own, since Ctrl-C is for Python to handle.
            self._process = subprocess.Popen(
                [program, *command, *given, "--pipe"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise errors.UsageError(
                f"cannot start {os.fspath(program)}: {error.strerror}; install it with "
                "`cargo install --path crates/cluster`, or give its path as `program`"
            ) from None
        self._owner, self._turn = os.getpid(), threading.Lock()
        self._end = weakref.finalize(self, _end, self._process, self._owner)
        try:
            self._exchange(b"")
        except errors.Error:
            self.close()
            raise

    def sql(
        self, text: str, parameters: Sequence[Any] | Mapping[str, Any] | None = None
    ) -> Result:
        """Run the statements of `text` now, and return the last one's rows, which are held in memory.

        `parameters` is a list of values for `$1`, `$2`..., or a dict of them for `$name`.
        Ctrl-C cancels the query and closes the connection.
        """
        import pyarrow

        from . import _arrow

        row = pyarrow.table(
            dict(_arrow.parameters([] if parameters is None else parameters))
        )
        values = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(values, row.schema) as writer:
            writer.write_table(row)
        body = values.getvalue().to_pybytes()
        head = json.dumps({"sql": text, "bytes": len(body)}, ensure_ascii=False)
        parts = self._exchange(head.encode() + b"\n" + body)
        tables = [pyarrow.ipc.open_stream(part).read_all() for part in parts]
        if not tables:
            return Result(pyarrow.table({}))
        # The first has the declared columns, and no rows.
        schema = tables[0].schema
        batches = [
            pyarrow.record_batch(batch.columns, schema=schema)
            for table in tables
            for batch in table.to_batches()
        ]
        return Result(pyarrow.Table.from_batches(batches, schema))

    def _exchange(self, request: bytes) -> list[bytes]:
        if not self._end.alive or os.getpid() != self._owner:
            raise errors.UsageError("the connection is closed, or is another process's")
        with self._turn:
            try:
                answers = self._answers(request)
            except BaseException:
                # The rest of the answer would be taken for the next one's.
                self.close()
                raise
        for answer, _ in answers:
            if "warning" in answer:
                warnings.warn(answer["warning"], errors.EngineWarning, stacklevel=3)
            elif fault := answer.get("error"):
                raise _EXCEPTIONS.get(fault["cause"], errors.Error)(fault["message"])
        return [body for answer, body in answers if "rows" in answer]

    def _answers(self, request: bytes) -> list[tuple[dict[str, Any], bytes]]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(request)
            requests.flush()
        answers = []
        while line := replies.readline():
            answer = json.loads(line)
            answers.append((answer, replies.read(answer.get("bytes", 0))))
            if "done" in answer or "error" in answer:
                return answers
        status = self._process.wait()
        kind = errors.UsageError if status == 2 else errors.ClusterError
        raise kind(
            f"manylane-cluster has ended with status {status}; standard error has its message"
        )

    def close(self) -> None:
        """End the child process, and a local cluster with it."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    scheduler: str | None = None,
    *,
    device: str | None = None,
    partitions: int | None = None,
    program: Program | None = None,
) -> Connection:
    """Connect to the scheduler at `host:port`. The arguments are those of `manylane-cluster sql`."""
    options = {"scheduler": scheduler, "device": device, "partitions": partitions}
    return Connection(program, options, ["sql"])


def local(
    executors: int | Sequence[str] = 2,
    *,
    device: str | None = None,
    threads: int | None = None,
    partitions: int | None = None,
    program: Program | None = None,
) -> Connection:
    """Start a cluster on this machine, which ends with the connection.

    `executors` is their number, or the devices of each, as in `["cpu", "cuda"]`.
    """
    if isinstance(executors, str):
        raise TypeError("executors is a number, or a list of devices")
    if isinstance(executors, int):
        chosen = [f"--executors={executors}"]
    else:
        chosen = [f"--executor-device={own}" for own in executors]
    options = {"device": device, "threads": threads, "partitions": partitions}
    return Connection(program, options, ["local", *chosen])
