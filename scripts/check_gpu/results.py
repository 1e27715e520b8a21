"""What the check has found so far. Steps on several threads add to it, and only ever append."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    # The name that `--only` takes to run it again.
    part: str
    summary: str
    details: str = ""
    # The program's arguments and the statements that reproduce it.
    arguments: str = ""
    sql: str = ""


@dataclass
class Step:
    name: str
    passed: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    # What the card said that it cannot do.
    declined: list[str] = field(default_factory=list)
    # What there was no time for.
    cut: list[str] = field(default_factory=list)
    # What had no answer on the CPU to compare with.
    skipped: list[str] = field(default_factory=list)
    # Those of `passed` in which the card ran a kernel.
    on_card: list[str] = field(default_factory=list)
    has_started: bool = False
    # Absent until it has ended.
    seconds: float | None = None

    @property
    def is_whole(self) -> bool:
        return self.seconds is not None and not self.cut


@dataclass(frozen=True)
class Measurement:
    suite: str
    workload: str
    device: str
    cold_ms: float
    warm_ms: float
    # Those that ran kernels in the cold run, and in the best warm one.
    cold_devices: tuple[str, ...]
    warm_devices: tuple[str, ...]
    answer_rows: int
    is_right: bool


@dataclass
class Report:
    card: str
    is_software: bool
    facts: dict[str, str]
    # The options of `check-gpu` that make the same data and queries.
    settings: str
    steps: dict[str, Step]
    measurements: list[Measurement] = field(default_factory=list)
    # Titles, each with some output of the program.
    appendices: list[tuple[str, str]] = field(default_factory=list)
    has_ended: bool = False

    @property
    def failures(self) -> list[Failure]:
        return [failure for step in self.steps.values() for failure in step.failures]

    @property
    def has_passed(self) -> bool:
        return not self.failures and any(step.on_card for step in self.steps.values())
