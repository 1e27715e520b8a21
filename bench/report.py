"""Measure everything that docs/performance.md shows, and rewrite its tables, its plot and the README's headline.

    cargo build --release --workspace
    pip install -r bench/requirements.txt -r bench/requirements-report.txt
    apt-get install postgresql victoria-metrics pocl-opencl-icd
    python bench/report.py DIR

DIR gets the data, which is written once, and each section's results as it ends. Running the command again
resumes. It refuses to mix results of different programs, machines, sizes or peers. A wrong answer fails
the run, and no page changes until every section that is not skipped has its results. It needs Linux.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import make_data
from harness import BenchError, needs, plot, run_main, summary
from harness.processes import in_new_process
from harness.results import (
    Facts,
    ResultStore,
    describe_commit,
    describe_machine,
    digest,
)
from harness.tables import Table, markers, rewrite
from sections import REPOSITORY, SECTIONS, Section, Setup

PAGES = [
    REPOSITORY / page
    for page in ("README.md", "docs/performance.md", "docs/cluster.md")
]
PLOT = REPOSITORY / "docs/performance.svg"
NOT_MEASURED = "Not measured on this commit."
DERIVED_TABLES = ("headline", "provenance", "sizes", "losses")
# With more, the report would take over a quarter of an hour on two cores.
RUNS = 3


def gather_facts(setup: Setup, sections: Sequence[Section]) -> Facts:
    """What the results of these sections depend on. Fails with a list of all that is missing."""
    facts = describe_machine() | {
        "manylane": digest(setup.program),
        "data": f"{setup.rows:,} rows and scale {setup.scale:g}",
    }
    missing = []
    for need in dict.fromkeys(need for section in sections for need in section.needs):
        try:
            facts |= needs.find(need, setup.program)
        except BenchError as error:
            users = " ".join(
                section.name for section in sections if need in section.needs
            )
            missing.append(f"{error} (or --skip {users})")
    if missing:
        raise BenchError("\n  ".join(["some sections cannot run:", *missing]))
    return facts


def check_pages() -> None:
    """Finds a broken marker before the long run rather than after it."""
    names = [
        *DERIVED_TABLES,
        *(name for section in SECTIONS for name in section.tables),
    ]
    for page in PAGES:
        rewrite(page.read_text(), dict.fromkeys(names, ""))
    marked = {name for page in PAGES for name in markers(page.read_text())}
    for name in names:
        if name not in marked:
            print(f"warning: no page has <!-- table: {name} -->", file=sys.stderr)


def measure(setup: Setup, sections: Sequence[Section], store: ResultStore) -> None:
    """Goes on after a failure, so that one run finds them all and the next has little left to do."""
    failed = []
    for section in sections:
        print(f"## {section.title}\n", flush=True)
        start, facts = time.monotonic(), gather_facts(setup, [section])
        store.check(facts)
        try:
            result = in_new_process(section.measure, setup)
        except Exception as error:  # noqa: BLE001 (reported here, and raised again below)
            failed.append(section.name)
            print(
                f"error: {error}"
                if isinstance(error, BenchError)
                else traceback.format_exc(),
                file=sys.stderr,
            )
            continue
        if gather_facts(setup, [section]) != facts:
            raise BenchError(
                f"a program or a peer changed while {section.name} was measured"
            )
        store.save(section.name, result, facts)
        print(*(table.markdown() for table in result.tables.values()), sep="\n\n")
        print(
            f"\n{result.method} It took {time.monotonic() - start:.0f} s.\n", flush=True
        )
    if failed:
        raise BenchError(
            f"no page was changed, since these sections failed: {' '.join(failed)}"
        )


def provenance(store: ResultStore) -> str:
    peers = ", ".join(
        f"{name} {store.facts[name]}"
        for name in needs.PEER_NAMES
        if name in store.facts
    )
    return f"Measured at commit {store.commit}, on {store.facts['machine']}. The peers are {peers}."


def publish(store: ResultStore) -> None:
    results = {
        section: store.results[section.name]
        for section in SECTIONS
        if section.name in store.results
    }
    tables = {
        name: table
        for result in results.values()
        for name, table in result.tables.items()
    }
    derived = {
        "headline": summary.headline(tables),
        "sizes": Table(
            ["Section", "Input and runs"],
            [[section.title, result.method] for section, result in results.items()],
        ),
        "losses": summary.losses(
            {section.title: tables[section.name] for section in results}
        ),
    }
    # An older table would belie the line that names the commit.
    blocks = {name: NOT_MEASURED for section in SECTIONS for name in section.tables}
    blocks |= {name: table.markdown() for name, table in (tables | derived).items()}
    blocks["provenance"] = provenance(store)
    texts = {page: rewrite(page.read_text(), blocks) for page in PAGES}
    plot.draw(summary.plotted(tables), PLOT)
    for page, text in texts.items():
        page.write_text(text)
    print(f"Rewrote the tables and the plot. {blocks['provenance']}")


def parse_arguments() -> argparse.Namespace:
    names = [section.name for section in SECTIONS]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections: {' '.join(names)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("dir", type=Path, help="a folder with room for 7 GB")
    parser.add_argument(
        "--manylane",
        type=Path,
        default=REPOSITORY / "target/release/manylane",
        help=f"the program, built from this commit, with {needs.CLUSTER_PROGRAM} and {needs.NATIVE_LIBRARY} beside it",
    )
    parser.add_argument(
        "--results", type=Path, metavar="FOLDER", help="by default DIR/results"
    )
    parser.add_argument(
        "--restart", action="store_true", help="forget the saved results"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--skip",
        nargs="+",
        default=[],
        metavar="SECTION",
        choices=[name for name in names if name not in summary.HEADLINE_TABLES],
        help="their tables will say that they were not measured",
    )
    choice.add_argument(
        "--only",
        nargs="+",
        choices=names,
        metavar="SECTION",
        help="measure these, and change no page",
    )
    make_data.add_size_options(parser)
    args = parser.parse_args()
    if not args.manylane.is_file():
        parser.error(
            f"there is no {args.manylane}: build it, or name it with --manylane"
        )
    return args


def main() -> None:
    args = parse_arguments()
    setup = Setup(
        args.manylane.resolve(), args.dir.resolve(), args.rows, args.scale, RUNS
    )
    sections = [
        s
        for s in SECTIONS
        if s.name not in args.skip and (not args.only or s.name in args.only)
    ]
    facts = gather_facts(setup, sections)
    if not args.only:
        needs.find("matplotlib", setup.program)
        check_pages()
    folder = args.results or setup.data / "results"
    if args.restart:
        for section in SECTIONS:
            (folder / f"{section.name}.json").unlink(missing_ok=True)
    store = ResultStore(folder, describe_commit(REPOSITORY))
    store.check(facts)
    pending = [section for section in sections if section.name not in store.results]
    if saved := [section.name for section in sections if section not in pending]:
        print(f"Already in {folder}: {' '.join(saved)}\n")
    sets = [name for section in pending for name in section.data]
    in_new_process(
        make_data.ensure, setup.data, make_data.Sizes(args.rows, args.scale), sets
    )
    measure(setup, pending, store)
    if not args.only:
        publish(store)


if __name__ == "__main__":
    run_main(main)
