"""Each section's results, saved as it ends so that an interrupted report can resume.

Invariant: the results in one folder agree on the programs, the machine, the data and the peers' versions.
"""

import hashlib
import json
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from . import BenchError
from .processes import CORES
from .tables import Table

Facts = dict[str, str]


@dataclass
class Result:
    tables: dict[str, Table]
    # The size of the input and the number of runs, in words.
    method: str


class ResultStore:
    """A folder of results, each with the facts that it depends on."""

    def __init__(self, folder: Path, commit: str) -> None:
        self.folder, self.commit = folder, commit
        self.facts: Facts = {}
        self.results: dict[str, Result] = {}
        for file in sorted(folder.glob("*.json")):
            saved = json.loads(file.read_text())
            self.check(saved["facts"])
            self.facts |= saved["facts"]
            # Only the same program may add to these, so no later commit went into it.
            self.commit = saved["commit"]
            tables = {name: Table(**table) for name, table in saved["tables"].items()}
            self.results[file.stem] = Result(tables, saved["method"])

    def check(self, facts: Mapping[str, str]) -> None:
        for key, value in facts.items():
            if self.facts.get(key, value) != value:
                raise BenchError(
                    f"results in {self.folder} were measured with {key} = {self.facts[key]}, and cannot be mixed "
                    f"with {value}. Start again with --restart, or name another folder with --results."
                )

    def save(self, section: str, result: Result, facts: Mapping[str, str]) -> None:
        self.check(facts)
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{section}.partial"
        partial.write_text(
            json.dumps(
                {"commit": self.commit, "facts": facts, **asdict(result)}, indent=1
            )
        )
        partial.replace(self.folder / f"{section}.json")
        self.facts |= facts
        self.results[section] = result


def digest(file: Path) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()[:16]


def describe_commit(repository: Path) -> str:
    def git(*arguments: str) -> str:
        done = subprocess.run(
            ["git", "-C", repository, *arguments],
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise BenchError(
                f"the report names its commit, but git says: {done.stderr.strip()}"
            )
        return done.stdout.strip()

    changed = git("status", "--porcelain", "--", "crates", "Cargo.*", "python/manylane")
    return git("rev-parse", "--short", "HEAD") + (
        " with uncommitted changes" if changed else ""
    )


def describe_machine() -> Facts:
    """`machine` is for print. `host` tells two machines of one kind apart."""
    pairs = re.findall(
        r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE
    )
    cpu = dict(pairs)
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    widths = {"avx512f": "AVX-512", "avx2": "AVX2", "sse2": "SSE2", "asimd": "NEON"}
    # A virtual machine's model name often leaves out the generation.
    details = (
        [f"family {cpu['cpu family']}, model {cpu['model']}"]
        if "cpu family" in cpu
        else []
    )
    details += [name for flag, name in widths.items() if flag in flags][:1]
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kind = "a virtual machine" if "hypervisor" in flags else "a machine"
    model = cpu.get("model name", platform.machine())
    return {
        "machine": f"{kind} with {CORES} cores of {model} ({', '.join(details)}) and {memory_gb:.0f} GB of memory",
        "host": platform.node(),
    }
