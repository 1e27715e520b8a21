"""Words the counts of a run, and its findings as SQL scripts that stand alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from .judge import Verdict
from .render import Renderer
from .run import Tally
from .shrink import Finding
from .tree import (
    Aggregate,
    Call,
    Change,
    Derived,
    Grouping,
    Join,
    Node,
    Order,
    Sampled,
    Select,
    SetOperation,
    Statement,
    Subquery,
    View,
    With,
    walk,
)


def counts(tally: Tally) -> str:
    total = tally.verdicts.total()

    def line(count: int, label: str) -> str:
        return f"{count:8,} {count / total:7.2%}  {label}"

    lines = [
        line(total, "Statements"),
        line(tally.with_rows, "of which PostgreSQL gives rows for"),
    ]
    if tally.duckdb_asked == total - tally.verdicts[Verdict.NO_ORACLE]:
        lines.append(line(tally.oracles_differ, "of which the oracles disagree on"))
    for verdict in Verdict:
        lines.append(line(tally.verdicts[verdict], verdict.value))
        places: dict[str, list[int]] = defaultdict(list)
        for finding in tally.findings:
            if finding.outcome.verdict is verdict:
                places[finding.symptom()].append(finding.index)
        for symptom, found in sorted(places.items(), key=lambda entry: -len(entry[1])):
            first = " ".join(map(str, found[: 3 if symptom else 20]))
            lines.append(f"{len(found):24,}  " + f"{symptom} (--at {first})".lstrip())
    return "\n".join(lines)


def features(statement: Statement) -> set[str]:
    return {name for node in walk(statement) for name in _features(node)}


def _features(node: Node) -> Iterator[str]:
    match node:
        case Call(form=form):
            yield form.name
        case Aggregate(form=form):
            yield form.name
            yield from ["FILTER"] * bool(node.filter)
            yield from ["DISTINCT aggregate"] * node.is_distinct
            if node.over:
                yield f"{node.over.frame.partition(' ')[0]} window".strip()
        case Subquery(name=name):
            yield name
        case Select():
            yield from ["DISTINCT"] * node.is_distinct
            yield from ["DISTINCT ON"] * bool(node.distinct_on)
            yield from ["HAVING"] * bool(node.having)
        case Join(kind):
            yield "CROSS JOIN" if kind == "," else kind
            yield from ["USING"] * bool(node.using)
        case Derived(is_lateral=True):
            yield "LATERAL"
        case Grouping(keys, kind) if keys:
            yield kind or "GROUP BY"
        case Order():
            yield "ORDER BY" if node.limit is None else "LIMIT"
            yield from ["OFFSET"] * bool(node.offset)
        case SetOperation(operator):
            yield operator
        case Sampled():
            yield "random"
        case With() | View() | Change():
            yield type(node).__name__.upper()


def reproduction(finding: Finding) -> str:
    outcome = finding.outcome
    script = Renderer().statement(finding.statement)
    lines = [f"-- Statement {finding.index}"]
    lines += [f"{sql};" for sql in (*finding.database.manylane_setup(), *script.steps)]
    answers = {
        "PostgreSQL": outcome.postgres,
        "DuckDB": outcome.duckdb,
        "manylane": outcome.manylane,
    }
    for engine, answer in answers.items():
        if answer is not None:
            text = str(answer).replace("\n", "\\n")
            lines.append(f"-- {engine + ':':11} {text[:600]}")
    return "\n".join(lines)


def reproductions(findings: Iterable[Finding]) -> str:
    """The gravest come first. Those with one message, or else with the same features, are together."""
    groups: dict[tuple[int, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        verdict = finding.outcome.verdict
        cause = finding.symptom() or ", ".join(sorted(features(finding.statement)))
        groups[-list(Verdict).index(verdict), f"{verdict.name}: {cause}"].append(
            finding
        )
    return "\n\n".join(
        f"-- ==== {title}\n" + "\n\n".join(map(reproduction, group))
        for (_, title), group in sorted(groups.items(), key=lambda entry: entry[0])
    )
