"""The core workload disc through psql beside PostgreSQL, and then the server under pgbench's load.

PostgreSQL runs with its default settings in a temporary folder. Both servers get the same rows, and a time is psql's own.
"""

import json
import os
import pwd
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import BenchError
from harness.needs import postgresql_folder
from harness.processes import background, resident_mb, wait_until
from harness.results import Result
from harness.tables import RATIO, Cell, Table

from . import Setup

INIT = """
CREATE TABLE t1 AS SELECT value AS id, random() * 100 AS x, random() * 100 AS y FROM range({rows});
CREATE TABLE orders AS SELECT value AS id, value % 1000 AS shop, random() * 100 AS amount FROM range(200000);
CREATE TABLE shops AS SELECT value AS shop, 'town ' || value % 20 AS town FROM range(1000);
"""
DISC = "SELECT COUNT(*) FROM t1 WHERE sqrt((x-25.6)^2 + (y-12.8)^2) < {}"

# Each with its weight.
MIX = {
    DISC.format(":n / 20.0"): 1,
    "SELECT * FROM orders WHERE id = :n": 8,
    "SELECT town, avg(amount) FROM orders JOIN shops USING (shop) WHERE orders.shop < :n GROUP BY town": 4,
    "SELECT id FROM orders WHERE shop <> :n ORDER BY amount DESC LIMIT 10": 3,
    "SELECT id, sum(amount) OVER (ORDER BY id) FROM orders WHERE shop = :n": 3,
    "CREATE OR REPLACE TABLE latest AS FROM orders WHERE shop = :n": 1,
}
CLIENTS = 64


def locate(program: str) -> str:
    return str(postgresql_folder() / program)


def run(program: str, *arguments: str, **options: Any) -> str:
    """Runs one of PostgreSQL's programs."""
    command = [locate(program), *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, **options
    )
    if done.returncode:
        raise BenchError(f"{program} failed: {done.stderr.strip()[-500:]}")
    return str(done.stdout)


def psql(server: str, *commands: str) -> str:
    return run(
        "psql",
        "-XAtq",
        "--set=ON_ERROR_STOP=1",
        server,
        *(f"--command={command}" for command in commands),
    )


def time_disc(server: str, runs: int, *settings: str) -> tuple[float, str]:
    output = psql(server, *settings, r"\timing on", *[DISC.format(15)] * (1 + runs))
    times = [float(ms) for ms in re.findall(r"Time: ([\d.]+) ms", output)]
    return min(times[1:]), output.split()[0]


@contextmanager
def manylane(setup: Setup, folder: Path) -> Iterator[tuple[int, str]]:
    """Gives the server's process id, and how to reach it."""
    (folder / "init.sql").write_text(INIT.format(rows=setup.rows))
    flags = ["--device=cpu", "--pg=0", "-f", "init.sql", "--allow-dir=."]
    log = folder / "log"
    with (
        log.open("w") as sink,
        background(
            [setup.program, "serve", *flags], cwd=folder, stderr=sink
        ) as process,
    ):
        wait_until(lambda: "\n" in log.read_text(), process)
        line = log.read_text().splitlines()[0]
        if not line.startswith("{"):
            raise BenchError(f"the server did not start: {line}")
        yield process.pid, f"host=127.0.0.1 port={json.loads(line)['pg'].split(':')[1]}"


@contextmanager
def postgresql() -> Iterator[str]:
    """Gives how to reach a new server, which listens only on a socket in a private folder."""
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"cwd": folder}
        # PostgreSQL refuses to run as root.
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {
                "user": nobody.pw_uid,
                "group": nobody.pw_gid,
                "extra_groups": [],
            }
        run(
            "initdb",
            "--pgdata=data",
            "--username=postgres",
            "--auth=trust",
            "--no-sync",
            **options,
        )
        command = [
            locate("postgres"),
            "-D",
            "data",
            "-k",
            folder,
            "-h",
            "",
            "-p",
            "5432",
        ]
        with background(command, stderr=subprocess.DEVNULL, **options) as process:
            server = f"host={folder} port=5432 user=postgres dbname=postgres"
            is_ready = [
                locate("pg_isready"),
                "--quiet",
                f"--dbname={server}",
            ]
            wait_until(
                lambda: subprocess.run(is_ready, check=False).returncode == 0,
                process,
                0.1,
            )
            yield server


def race(ours: str, folder: Path, runs: int) -> Table:
    psql(ours, "COPY t1 TO 't1.csv'")
    rows: list[list[Cell]] = []
    with postgresql() as theirs:
        psql(
            theirs,
            "CREATE TABLE t1 (id bigint, x float8, y float8)",
            rf"\copy t1 FROM '{folder}/t1.csv' CSV HEADER",
            "VACUUM (FREEZE, ANALYZE) t1",
            "CHECKPOINT",
        )
        own, answer = time_disc(ours, runs)
        for jit in ("on", "off"):
            other, count = time_disc(theirs, runs, f"SET jit = {jit}")
            if count != answer:
                raise BenchError(
                    f"manylane counts {answer} points, and PostgreSQL {count}"
                )
            rows.append(
                [f"disc, with PostgreSQL's `jit` {jit}", own, other, other / own]
            )
    return Table(["Query", "manylane", "PostgreSQL", RATIO], rows)


def load(pid: int, server: str, seconds: int, folder: Path) -> Table:
    """pgbench ends with an error if any statement fails."""
    flags = [
        "--no-vacuum",
        f"--client={CLIENTS}",
        f"--time={seconds}",
        "--protocol=extended",
    ]
    for place, (sql, weight) in enumerate(MIX.items()):
        (folder / f"{place}.sql").write_text(f"\\set n random(1, 999)\n{sql};\n")
        flags.append(f"--file={folder}/{place}.sql@{weight}")
    resident = []
    with ThreadPoolExecutor(1) as pool:
        clients = pool.submit(
            run, "pgbench", *flags, f"{server} options=-cclient_min_messages=warning"
        )
        for _ in range(10):
            time.sleep(seconds / 10.5)
            resident.append(resident_mb(pid))
        statements = int(re.findall(r"actually processed: (\d+)", clients.result())[0])
    return Table(
        ["Clients", "Seconds", "Statements", "Least resident, MB", "Most resident, MB"],
        [[CLIENTS, seconds, statements, min(resident), max(resident)]],
    )


def measure(setup: Setup) -> Result:
    with (
        tempfile.TemporaryDirectory() as name,
        manylane(setup, Path(name)) as (pid, server),
    ):
        tables = {
            "server": race(server, Path(name), setup.runs),
            "server-load": load(pid, server, max(setup.rows // 500_000, 2), Path(name)),
        }
    return Result(tables, f"{setup.rows:,} rows. {setup.best_of}")
