"""Starts a throw-away PostgreSQL server."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo


def programs() -> Path | None:
    """The folder of `initdb` and `postgres`, which Debian keeps off the PATH."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    versions = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(versions, key=lambda path: float(path.parts[-3]), default=None)
    return newest.parent if newest else None


@contextlib.contextmanager
def server(given: str | None = None) -> Iterator[str]:
    """Gives a connection string: `given`, or that of a new server on a Unix socket."""
    if given:
        yield given
        return
    folder = programs()
    if folder is None:
        raise OSError("no PostgreSQL server is installed: apt install postgresql")
    with tempfile.TemporaryDirectory(prefix="manylane-postgres-") as home:
        options: dict[str, Any] = {"cwd": home, "stderr": subprocess.STDOUT}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(home, user.pw_uid, user.pw_gid)
            options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        flags = ["--no-sync", "--auth=trust", "--username=postgres"]
        made = subprocess.run(
            [
                folder / "initdb",
                *flags,
                "--locale=C.UTF-8",
                "--lc-collate=C",
                "--encoding=UTF8",
                "data",
            ],
            stdout=subprocess.PIPE,
            text=True,
            check=False,
            **options,
        )
        if made.returncode:
            raise OSError(f"initdb failed:\n{made.stdout}")
        settings = [
            "--listen_addresses=",
            "--fsync=off",
            "--log_min_error_statement=panic",
        ]
        log = Path(home, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [folder / "postgres", "-D", "data", "-k", home, *settings],
                stdout=output,
                **options,
            )
        try:
            address = make_conninfo(host=home, port=5432, user="postgres")
            _wait_for(address, process, log)
            yield address
        finally:
            process.send_signal(signal.SIGQUIT)
            process.wait()


def _wait_for(address: str, process: "subprocess.Popen[Any]", log: Path) -> None:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(psycopg.OperationalError):
            psycopg.connect(address).close()
            return
        time.sleep(0.05)
    raise OSError(f"PostgreSQL did not start:\n{log.read_text()}")
