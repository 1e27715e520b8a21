"""What a section needs besides the program. Each function gives facts about it, or says how to get it."""

import importlib.metadata
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import BenchError
from .results import Facts, digest

# By import name: the name in print, and the one for pip.
PACKAGES = {
    "duckdb": ("DuckDB", "duckdb"),
    "polars": ("Polars", "polars"),
    "datafusion": ("DataFusion", "datafusion"),
    "numpy": ("NumPy", "numpy"),
    "scipy": ("SciPy", "scipy"),
    "faiss": ("faiss", "faiss-cpu"),
    "torch": ("PyTorch", "torch"),
    "tensorflow": ("TensorFlow", "tensorflow-cpu"),
    "matplotlib": ("Matplotlib", "matplotlib"),
}
PEER_NAMES = [*(name for name, _ in PACKAGES.values()), "PostgreSQL", "VictoriaMetrics"]
NATIVE_LIBRARY = "lib_native.so"
CLUSTER_PROGRAM = "manylane-cluster"


def find(need: str, program: Path) -> Facts:
    if need in PACKAGES:
        return _package(need)
    finders: dict[str, Callable[[], Facts]] = {
        "postgresql": _postgresql,
        "victoria-metrics": _victoria_metrics,
        "opencl": lambda: _opencl(program),
        "package": lambda: _built(program.with_name(NATIVE_LIBRARY), "manylane-python"),
        "cluster": lambda: _built(
            program.with_name(CLUSTER_PROGRAM), "manylane-cluster"
        ),
    }
    return finders[need]()


def _package(module: str) -> Facts:
    name, distribution = PACKAGES[module]
    for candidate in (distribution, module):
        try:
            return {name: importlib.metadata.version(candidate)}
        except importlib.metadata.PackageNotFoundError:
            continue
    raise BenchError(f"{name} is not installed: pip install {distribution}")


def _built(file: Path, crate: str) -> Facts:
    if not file.exists():
        raise BenchError(f"there is no {file}: cargo build --release -p {crate}")
    return {file.name: digest(file)}


def postgresql_folder() -> Path:
    """Debian keeps the server's programs off the `PATH`."""
    on_path = shutil.which("initdb")
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not on_path and not installed:
        raise BenchError("PostgreSQL is not installed: apt-get install postgresql")
    return Path(on_path or installed[-1]).resolve().parent


def _version(*command: str | Path) -> str | None:
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = re.search(r"\d+(\.\d+)+", done.stdout + done.stderr)
    return found[0] if found else None


def _postgresql() -> Facts:
    return {
        "PostgreSQL": _version(postgresql_folder() / "postgres", "--version")
        or "of an unknown version"
    }


def _victoria_metrics() -> Facts:
    if not shutil.which("victoria-metrics"):
        raise BenchError(
            "VictoriaMetrics is not installed: apt-get install victoria-metrics"
        )
    # Debian's build does not know its own version.
    version = _version("victoria-metrics", "--version") or _version(
        "dpkg-query", "--show", "victoria-metrics"
    )
    return {"VictoriaMetrics": version or "of an unknown version"}


def _opencl(program: Path) -> Facts:
    done = subprocess.run(
        [program, "--device=opencl", "SELECT 1"],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise BenchError(
            f"there is no OpenCL device (apt-get install pocl-opencl-icd): {done.stderr.strip()}"
        )
    return {}
