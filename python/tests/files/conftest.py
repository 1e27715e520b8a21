"""The program in a folder of its own, and servers on loopback for it to read from."""

import os
import subprocess

import pytest
from loopback import Bucket, serving


class Program:
    def __init__(self, folder):
        self.folder, self.temp, self.home = (
            folder / n for n in ("work", "tmp", "home")
        )
        for path in (self.folder, self.temp, self.home):
            path.mkdir()
        self.variables = {
            "PATH": os.environ["PATH"],
            "TMPDIR": str(self.temp),
            "HOME": str(self.home),
            "MANYLANE_DEVICE": "cpu",
        }

    def start(self, *arguments, limits=":", stdin=subprocess.DEVNULL, **variables):
        command = ["sh", "-c", f'{limits}; exec "$@"', "sh", "manylane"]
        return subprocess.Popen(
            [*command, "--threads=2", "--format=csv", *arguments],
            cwd=self.folder,
            env={**self.variables, **variables},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )

    def run(self, *arguments, **options):
        """Its status, its rows without their header, and its messages."""
        with self.start(*arguments, **options) as process:
            try:
                out, err = process.communicate(timeout=60)
            finally:
                process.kill()
        return process.returncode, out.splitlines()[1:], err

    def rows(self, *arguments, **options):
        status, rows, err = self.run(*arguments, **options)
        assert (status, err) == (0, "")
        return rows

    def error(self, *arguments, **options):
        status, _, err = self.run(*arguments, **options)
        assert status == 1 and "panicked" not in err, err
        return err

    def files(self, folder="."):
        top = self.folder / folder
        return sorted(str(p.relative_to(top)) for p in top.rglob("*") if p.is_file())


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path)


@pytest.fixture
def bucket(program):
    """The bucket `data`, which `program` has the keys to."""
    bucket = Bucket()
    with serving(bucket.answer) as url:
        program.variables |= {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
        }
        yield bucket


@pytest.fixture
def trials():
    """How many seeded trials to make, of a quick number and a full one."""
    is_full = bool(os.environ.get("MANYLANE_TEST_LONG"))
    return lambda quick, full: full if is_full else quick
