"""A sample of `scripts/edge_values`, and the checks that it can tell a wrong answer from a right one."""

import random
from dataclasses import replace

import pytest
from differential.engines import DuckDB, Manylane, Postgres
from edge_values import known
from edge_values.compare import EFFORTS, Comparison, Verdict
from edge_values.forms import NOT_COMPARED, Form, all_forms, shared_names
from edge_values.pools import TYPES

PROGRAM = "manylane"
# Beside one form of each name.
FURTHER_FORMS = 60


class Planted(Manylane):
    """Runs `wrong` wherever a statement says `right`."""

    right = wrong = ""

    def run(self, sql):
        return super().run(sql.replace(self.right, self.wrong))


@pytest.fixture(scope="module")
def comparison(postgres_address):
    with (
        Postgres(postgres_address) as postgres,
        DuckDB() as duckdb,
        Planted(PROGRAM, "cpu") as fused,
        Manylane(PROGRAM, "off") as unfused,
    ):
        ours = {"cpu": fused, "off": unfused}
        yield Comparison(postgres, duckdb, ours, EFFORTS["quick"])


@pytest.fixture(scope="module")
def shared(comparison):
    return shared_names(comparison.postgres, PROGRAM)


@pytest.fixture(scope="module")
def forms(comparison, shared):
    return all_forms(comparison.postgres, shared)


def test_every_shared_name_has_a_form(shared, forms):
    assert len(shared) > 100
    assert shared - {form.name for form in forms} <= NOT_COMPARED


def test_every_name_gives_postgresqls_answers(comparison, forms):
    shuffled = random.Random(0).sample(forms, len(forms))
    sample = [*{form.name: form for form in shuffled}.values()]
    sample += shuffled[:FURTHER_FORMS]
    found = [one for form in sample for one in comparison.differences(form)]
    assert [str(one) for one in found if not known.explanation(one)] == []
    assert comparison.cases_compared > 20 * len(sample)


def test_every_listed_difference_names_a_form(forms):
    for entry in [*known.REFUSED, *known.ACCEPTED]:
        assert any(entry.names(form) for form in forms), entry


@pytest.mark.parametrize(
    ("right", "wrong", "verdict"),
    [
        (" / a1", " % a1", Verdict.DIFFERENT),
        (" / a1", " / nullif(a1, 0)", Verdict.ACCEPTED),
        (" / a1", " / (a1 - a1)", Verdict.REFUSED),
    ],
)
def test_a_planted_fault_is_found(comparison, monkeypatch, right, wrong, verdict):
    small = replace(TYPES["int4"], texts=("0", "2", "7"))
    form = Form("/", "{0} / {1}", (small, small))
    assert comparison.differences(form) == []
    monkeypatch.setattr(comparison.ours["cpu"], "right", right)
    monkeypatch.setattr(comparison.ours["cpu"], "wrong", wrong)
    found = comparison.differences(form)
    assert {one.verdict for one in found} == {verdict}
    assert not any(known.explanation(one) for one in found)
