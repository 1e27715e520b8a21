import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import manylane

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))

from differential import postgres


@pytest.fixture
def con():
    with manylane.connect("cpu", threads=3) as connection:
        yield connection


@pytest.fixture(params=["cpu", "opencl:0", "cuda:0"])
def device(request):
    try:
        manylane.connect(request.param).close()
    except manylane.DeviceError as error:
        if request.param.split(":")[0] in os.environ.get(
            "MANYLANE_TEST_REQUIRE", ""
        ).split(","):
            raise
        pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Two Parquet files of uneven row groups, whose `id` counts the rows."""
    path = tmp_path_factory.mktemp("data")
    ids = np.arange(50_000)
    table = pa.table({"id": ids, "x": ids / 8})
    pq.write_table(table[:30_000], path / "a.parquet", row_group_size=4_000)
    pq.write_table(table[30_000:], path / "b.parquet", row_group_size=1_500)
    return path


@pytest.fixture
def python(tmp_path):
    """Runs code in a process of its own, which must end well, and gives what it printed."""

    def run(code, **variables):
        command = [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            textwrap.dedent(code),
        ]
        ended = subprocess.run(
            command,
            cwd=tmp_path,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout.strip()

    return run


@pytest.fixture(scope="session")
def postgres_address():
    """The connection string of a throw-away PostgreSQL server."""
    required = os.environ.get("MANYLANE_TEST_REQUIRE", "").split(",")
    if postgres.programs() is None and "postgres" not in required:
        pytest.skip("no PostgreSQL server is installed")
    with postgres.server() as address:
        yield address
