"""Queries on a cluster of this machine, fused and under `--device off`, and on one process. All read Parquet.

It also measures the cost of a task, and works out from both the estimate in docs/cluster.md.
"""

import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow.parquet as pq
from harness import BenchError
from harness.needs import CLUSTER_PROGRAM
from harness.processes import CORES, background, cpu_seconds
from harness.program import create_tables, run_script
from harness.results import Result
from harness.suites import Workload, load_suite
from harness.tables import Cell, Table, geometric_means

from . import Setup

EXECUTORS = 2
THREADS = max(1, CORES // EXECUTORS)
RUNS = 2
WAYS = ("Fused", "Off", "One process")
SIZES = ("Stages", "MB read", "MB shuffled")
# The assumptions of the estimate, which docs/cluster.md states. Rates are in GB/s.
MACHINE_CORES, LINK_RATE, DISK_RATE = 16, 1.25, 3.0
Figures = dict[str, float]


@contextmanager
def cluster(program: Path) -> Iterator[tuple[list[str], list[int]]]:
    """Gives the command of a client, and the process ids of the scheduler and the executors."""
    pids = []
    with ExitStack() as processes:

        def start(role: str, *flags: str) -> str:
            process = processes.enter_context(
                background([program, role, *flags], stdout=subprocess.PIPE)
            )
            pids.append(process.pid)
            line = process.stdout.readline() if process.stdout else ""
            if " ready at " not in line:
                raise BenchError(f"the {role} did not start")
            return line.split()[-1]

        scheduler = "--scheduler=" + start("scheduler", "--bind=127.0.0.1:0")
        for _ in range(EXECUTORS):
            start("executor", scheduler, "--device=cpu", f"--threads={THREADS}")
        yield [str(program), "sql", scheduler], pids


def stages(client: list[str], setup: list[str], sql: str) -> list[tuple[int, int]]:
    """Runs the query, and gives each stage's tasks and shuffled bytes."""
    plan = run_script(client, [*setup, f"EXPLAIN ANALYZE {sql}"])
    found = re.findall(r"tasks=(\d+), shuffle_rows=\d+, shuffle_bytes=(\d+)", plan)
    if not found:
        raise BenchError(f"EXPLAIN ANALYZE shows no stage for: {sql}")
    return [(int(tasks), int(size)) for tasks, size in found]


def bytes_read(workload: Workload) -> int:
    """The size in their files of the columns that the query names."""
    words, size = set(re.findall(r"\w+", workload.sql().lower())), 0
    for file in workload.files.values():
        metadata = pq.read_metadata(file)
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            chunks = map(group.column, range(group.num_columns))
            size += sum(
                chunk.total_compressed_size
                for chunk in chunks
                if chunk.path_in_schema in words
            )
    return size


def run(setup: Setup, client: list[str], workload: Workload) -> Figures:
    expected = workload.expected()
    commands = ([*client, "--device=cpu"], [*client, "--device=off"], setup.command)
    times = [
        workload.time_program(command, False, RUNS, expected) for command in commands
    ]
    shuffled = [
        size
        for _, size in stages(
            commands[0], create_tables(workload.files, False), workload.sql()
        )
    ]
    sizes = [len(shuffled), bytes_read(workload) / 1e6, sum(shuffled) / 1e6]
    return dict(zip(WAYS + SIZES, times + sizes, strict=True))


def task_cost(client: list[str], pids: list[int], partitions: int) -> tuple[int, float]:
    """The number of tasks of a query that does next to nothing in each, and the cluster's CPU seconds for it."""
    before = sum(map(cpu_seconds, pids))
    sql = "SELECT value % 100000 AS k, count(*) AS n FROM range(1000000) GROUP BY k"
    tasks = sum(
        count
        for count, _ in stages(
            [*client, "--device=cpu", f"--partitions={partitions}"], [], sql
        )
    )
    return tasks, sum(map(cpu_seconds, pids)) - before


def tabulate(workloads: dict[str, Figures]) -> Table:
    rows: list[list[Cell]] = [
        [
            name,
            row["Fused"],
            row["Off"],
            row["Off"] / row["Fused"],
            row["One process"],
            *map(row.get, SIZES),
        ]
        for name, row in workloads.items()
    ]
    return Table(
        ["Workload", "Fused", "Off", "Off / fused", "One process", *SIZES], rows
    )


def estimate(figures: Figures, task_s: float) -> dict[str, Cell]:
    """From what size of input a cluster's higher rate makes up for the cost of its stages."""
    read_mb, shuffled = figures["MB read"], figures["MB shuffled"] / figures["MB read"]
    alone = min(read_mb / figures["One process"] * MACHINE_CORES / CORES, DISK_RATE)
    cores = read_mb / figures["Fused"] * MACHINE_CORES / (EXECUTORS * THREADS)
    link = LINK_RATE / (1 + shuffled)

    def rate(machines: int) -> float:
        return alone if machines == 1 else machines * min(cores, link)

    def overhead_s(machines: int) -> float:
        return (
            0
            if machines == 1
            else figures["Stages"] * machines * MACHINE_CORES * task_s
        )

    def break_even_gb(more: int, fewer: int) -> Cell:
        saved_s = 1 / rate(fewer) - 1 / rate(more)
        return (
            round((overhead_s(more) - overhead_s(fewer)) / saved_s)
            if saved_s > 0
            else "never"
        )

    return {
        "Stages": round(figures["Stages"]),
        "Seconds that they cost on 10 machines": overhead_s(10),
        "Bytes shuffled for one read": shuffled,
        "One machine alone, GB/s": alone,
        "What an executor's cores could do, GB/s": cores,
        "What its link lets it do, GB/s": link,
        "10 machines beat one from, GB": break_even_gb(10, 1),
        "The speed-up of 10 on far more data": rate(10) / alone,
        "100 machines beat one from, GB": break_even_gb(100, 1),
        "The speed-up of 100 on far more data": rate(100) / alone,
        "100 machines beat 10 from, GB": break_even_gb(100, 10),
        "The link at which cores become the limit, Gbit/s": round(
            8 * cores * (1 + shuffled)
        ),
    }


def tabulate_estimates(workloads: dict[str, Figures], task_s: float) -> Table:
    columns = [estimate(figures, task_s) for figures in workloads.values()]
    return Table(
        ["Estimate", *workloads],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
    )


def measure(setup: Setup) -> Result:
    # A task for each core of the estimate's 100 machines, at the full size.
    partitions = max(min(setup.rows // 6250, 100 * MACHINE_CORES), 16)
    with cluster(setup.program.with_name(CLUSTER_PROGRAM)) as (client, pids):
        core, tpch = (
            {
                workload.name: run(setup, client, workload)
                for workload in load_suite(suite, setup.data)
            }
            for suite in ("core", "tpch")
        )
        tasks, seconds = task_cost(client, pids, partitions)
    total = {key: sum(row[key] for row in tpch.values()) for key in WAYS + SIZES}
    most = max(tpch, key=lambda name: tpch[name]["MB shuffled"])
    summary = {
        "TPC-H, geometric mean": geometric_means(
            [{way: row[way] for way in WAYS} for row in tpch.values()]
        ),
        f"Its {len(tpch)} queries together": total,
        f"Its {most}, which shuffles most": tpch[most],
    }
    typical = {
        "haversine": core["haversine"],
        "A mean TPC-H query": {key: value / len(tpch) for key, value in total.items()},
        f"TPC-H's {most}": tpch[most],
    }
    tables = {
        "cluster": tabulate(core | summary),
        "cluster-tasks": Table(
            ["Tasks", "CPU seconds", "Milliseconds a task"],
            [[tasks, seconds, 1000 * seconds / tasks]],
        ),
        "cluster-estimate": tabulate_estimates(typical, seconds / tasks),
    }
    method = (
        f"{setup.rows:,} rows, and TPC-H at scale {setup.scale:g}, on {EXECUTORS} executors "
        f"with `--threads {THREADS}`. Best of {RUNS}."
    )
    return Result(tables, method)
