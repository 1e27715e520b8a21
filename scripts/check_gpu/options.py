"""The command line."""

import argparse
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

STEPS = (
    "selftest",
    "sql",
    "random",
    "profile",
    "core",
    "groups",
    "etl",
    "tpch",
    "explain",
)

# The size at which the queries of bench/ are as written, and TPC-H has scale factor 1.
FULL_ROWS = 10_000_000


@dataclass(frozen=True)
class Options:
    program: str
    device: str | None
    rows: int
    queries: int
    seed: int
    time_limit: float
    hang_limit: float | None
    jobs: int
    only: list[str]
    output: Path
    keep: Path | None

    def wants(self, step: str) -> bool:
        return not self.only or any(name.split(":")[0] == step for name in self.only)

    def parts(self, step: str) -> list[str]:
        """The parts of `step` that were named. An empty list stands for all."""
        if step in self.only:
            return []
        pairs = (name.partition(":") for name in self.only)
        return list(dict.fromkeys(part for of, _, part in pairs if of == step))


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _count(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d*)([km]?)", text.lower())
    if not found:
        raise argparse.ArgumentTypeError("give a whole number, such as 8, 100k or 10M")
    return int(found[1]) * {"": 1, "k": 1_000, "m": 1_000_000}[found[2]]


def _seed(text: str) -> int:
    if not re.fullmatch("[0-9]+", text):
        raise argparse.ArgumentTypeError("give a whole number from 0 on")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) or not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError("give a number of seconds above zero")
    return float(text)


def _device(text: str) -> str:
    found = re.fullmatch(r"(cuda|opencl)(?::([0-9]+))?", text)
    if not found:
        raise argparse.ArgumentTypeError("give cuda[:N] or opencl[:N]")
    return f"{found[1]}:{int(found[2] or 0)}"


def _names(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name.split(":")[0] not in STEPS:
            raise argparse.ArgumentTypeError(
                f"{name!r} is not one of {', '.join(STEPS)}"
            )
    return names


def parse() -> Options:
    parser = argparse.ArgumentParser(
        prog="scripts/check-gpu",
        description="Check a GPU's answers against the CPU's, time both, and write one report.",
        epilog="The exit status is 1 if anything failed, and 2 if the check could not start.",
    )
    add = parser.add_argument
    add("program", help="the manylane program, which may be packed with xz")
    add(
        "--device",
        type=_device,
        help="cuda[:N] or opencl[:N] (default: the first card found)",
    )
    add(
        "--rows",
        type=_count,
        default=FULL_ROWS,
        metavar="N",
        help="the size of the workloads; TPC-H has scale factor 1 for each 10M (default: 10M)",
    )
    add(
        "--queries",
        type=_count,
        default=360,
        metavar="N",
        help="how many random queries (default: 360)",
    )
    add(
        "--seed",
        type=_seed,
        default=1,
        metavar="N",
        help="for the data and the random queries (default: 1)",
    )
    add(
        "--time-limit",
        type=_seconds,
        default=480,
        metavar="SECONDS",
        help="for the whole check (default: 480)",
    )
    add(
        "--hang-limit",
        type=_seconds,
        metavar="SECONDS",
        help="after which a statement counts as hung (default: 30, or 120 on a software device)",
    )
    add(
        "--jobs",
        type=_count,
        default=min(8, math.ceil(cores() / 2)),
        metavar="N",
        help="how many processes check answers at once (default: half the cores, up to 8)",
    )
    add(
        "--only",
        type=_names,
        action="extend",
        default=[],
        metavar="NAMES",
        help=f"some of {','.join(STEPS)}, or parts such as sql:casts,random:17,tpch:q6",
    )
    add(
        "--output",
        type=Path,
        default=Path("gpu-report.md"),
        metavar="FILE",
        help="the report (default: gpu-report.md)",
    )
    add(
        "--keep",
        type=Path,
        metavar="DIR",
        help="work in this new folder, and leave the data there",
    )
    return Options(**vars(parser.parse_args()))
