"""What the steps share, and the rules by which they judge an outcome."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from . import CannotStart
from .options import Options
from .process import Ending
from .program import Case, Outcome, Program, script
from .results import Failure, Report, Step

T = TypeVar("T")

# How the program words two things that are not a wrong answer or a plain error.
DECLINED = "the CPU would take over"
TAKEOVER = "the CPU took over"

# As in the Rust tests: results do not depend on the machine, and a small table has several batches.
TEST_ARGUMENTS = ("--threads", "3")
TEST_SETUP = ("SET datafusion.execution.batch_size = 8192",)


@dataclass(frozen=True)
class Check:
    options: Options
    program: Program
    report: Report

    @property
    def card(self) -> str:
        return self.report.card

    def in_parallel(self, work: Callable[[T], None], items: Iterable[T]) -> None:
        with ThreadPoolExecutor(self.options.jobs) as pool:
            list(pool.map(work, items))


def select(options: Options, step: str, names: Iterable[str]) -> list[str]:
    """Those of a step's parts that were asked for."""
    known, wanted = list(names), options.parts(step)
    if unknown := [name for name in wanted if name not in known]:
        raise CannotStart(
            f"{step} has no part {unknown[0]!r}. It has {', '.join(known)}."
        )
    return (wanted or known) if options.wants(step) else []


@dataclass(frozen=True)
class Attempt:
    """One case on one device, which ends up in exactly one of its step's lists."""

    step: Step
    part: str
    case: Case
    device: str
    outcome: Outcome
    # All that ran before it and that it depends on.
    setup: Sequence[str]
    arguments: Sequence[str] = ()

    @property
    def title(self) -> str:
        return f"{self.case.name} on {self.device}"

    def fail(self, summary: str, details: str = "") -> None:
        self.step.failures.append(
            Failure(
                self.part,
                f"{self.title} {summary}",
                "\n".join(filter(None, (details, self.outcome.message))),
                shlex.join(["--device", self.device, *self.arguments, "--timing"]),
                script([*self.setup, *self.case.statements]),
            )
        )

    def succeed(self, card: str) -> None:
        self.step.passed.append(self.title)
        if card in self.outcome.devices:
            self.step.on_card.append(self.title)

    def ran_to_end(self) -> bool:
        """If not, this records why."""
        ending, message = self.outcome.ending, self.outcome.message
        if ending is Ending.CUT:
            self.step.cut.append(
                f"{self.title} ({message.splitlines()[-1]})"
                if message
                else self.case.name
            )
        elif ending is Ending.ERROR and DECLINED in message:
            self.step.declined.append(f"{self.case.name}: {message}")
        elif ending is not Ending.DONE:
            self.fail(ending.value)
        elif TAKEOVER in message:
            self.fail("lost its GPU")
        else:
            return True
        return False

    def ran_on_device(self, reference: Outcome) -> bool:
        """Whether it ran kernels there alone, in each statement for which the CPU ran some."""
        for own, cpu in zip(self.outcome.timings, reference.timings, strict=True):
            if own.devices != (self.device,) and (own.devices or cpu.devices):
                used = ", ".join(own.devices) or "no device"
                self.fail(
                    "ran no kernel there"
                    if self.device not in own.devices
                    else "used other devices",
                    f"Kernels ran on {used}.",
                )
                return False
        return True
