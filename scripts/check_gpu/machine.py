"""Finds the card, and describes the machine and the program."""

import importlib.util
import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from . import CHECKOUT, CannotStart, process
from .options import cores
from .process import Ending
from .program import Program

# Those that change what is measured.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "MANYLANE_GPU_MEMORY",
    "MANYLANE_GPU_WITHOUT",
    "MANYLANE_MEMORY",
    "MANYLANE_NVRTC",
    "MANYLANE_THREADS",
)


@dataclass(frozen=True)
class Card:
    """An entry of `manylane devices`."""

    name: str
    details: list[str]

    @property
    def is_software(self) -> bool:
        return self.detail("it runs on the CPU") is not None

    @property
    def is_usable(self) -> bool:
        return self.detail("not usable:") is None

    def detail(self, prefix: str) -> str | None:
        """The rest of the line that starts so."""
        lines = (line for line in self.details if line.startswith(prefix))
        return next((line.removeprefix(prefix).strip() for line in lines), None)


def cards(listing: str) -> list[Card]:
    entries = re.findall(
        r"^((?:cuda|opencl):\d+) +(.*(?:\n +.*)*)", listing, re.MULTILINE
    )
    return [Card(name, re.split(r"\n +", details)) for name, details in entries]


def version(program: Program, deadline: float) -> str:
    try:
        finished = program.call(["--version"], deadline)
    except OSError as error:
        raise CannotStart(f"cannot run the program: {error}") from error
    if finished.ending is Ending.CUT:
        raise CannotStart("the time ran out before the program gave its version.")
    if finished.ending is not Ending.DONE or not finished.stdout.startswith(
        "manylane "
    ):
        raise CannotStart(
            f"this is not a manylane that runs here. --version gave:\n{finished.output}"
        )
    return finished.stdout.strip()


def list_devices(program: Program, deadline: float) -> str:
    """If the program finds no NVRTC, it is given this Python's from then on."""
    finished = program.call(["devices"], deadline)
    lacks_nvrtc = not all(card.is_usable for card in cards(finished.stdout))
    if (
        lacks_nvrtc
        and not os.environ.get("MANYLANE_NVRTC")
        and (wheel := _nvrtc_wheel())
    ):
        program.variables["MANYLANE_NVRTC"] = wheel
        finished = program.call(["devices"], deadline)
    if finished.ending is not Ending.DONE:
        raise CannotStart(
            f"`manylane devices` {finished.ending.value}:\n{finished.output}"
        )
    return finished.stdout.strip()


def choose(listing: str, name: str | None) -> Card:
    usable = [card for card in cards(listing) if card.is_usable]
    for card in usable:
        if card.name == name or not (name or card.is_software):
            return card
    problem = f"there is no usable device {name}." if name else "no GPU was found."
    if usable and not name:
        problem += (
            f" To try the check on a software device, give --device {usable[0].name}."
        )
    raise CannotStart(f"{problem} `manylane devices` says:\n\n{listing}")


def describe(program: Program, card: Card, deadline: float) -> dict[str, str]:
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    variables = {**os.environ, **program.variables}
    link = "driver_version,pcie.link.gen.max,pcie.link.width.current,memory.used,compute_mode"
    facts = {
        "Card": f"{card.name}, {card.details[0]}",
        "Driver": card.detail("driver:"),
        "Compiler": card.detail("compiler:"),
        "nvidia-smi": _ask(
            ["nvidia-smi", f"--query-gpu={link}", "--format=csv"], deadline
        ),
        "Machine": f"{_processor()}, {cores()} cores, {memory_bytes / 2**30:.0f} GiB",
        "Load at the start": f"{os.getloadavg()[0]:.1f}",
        "System": platform.platform(),
        "Checkout": _ask(["git", "describe", "--always", "--dirty"], deadline),
        "Variables": " ".join(
            f"{name}={variables[name]}" for name in VARIABLES if name in variables
        ),
    }
    return {name: fact for name, fact in facts.items() if fact}


def _ask(command: list[str], deadline: float) -> str | None:
    """What a program prints, if it is there and works."""
    if not shutil.which(command[0]):
        return None
    finished = process.run(command, CHECKOUT, {}, deadline, hang_seconds=5)
    return finished.stdout.strip() if finished.ending is Ending.DONE else None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = re.search(r"^model name\s*: (.*)", text, re.MULTILINE)
    return found[1] if found else platform.machine()


def _nvrtc_wheel() -> str | None:
    package = importlib.util.find_spec("nvidia")
    folders = (package.submodule_search_locations or []) if package else []
    return next(
        (folder for folder in folders if any(Path(folder).glob("*/lib/libnvrtc.so.*"))),
        None,
    )
