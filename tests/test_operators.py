"""Every entry of the table of operators, in every mode. `--full` tries all that is sampled."""

import pytest
from operator_harness import checks, plans
from operator_table import _manual, families, public_operators

ENTRIES = [(name, case) for name, family in families().items() for case in family.CASES]
SHARES = plans.share_out(ENTRIES)


def test_every_public_operator_has_an_entry():
    named = {name for _, case in ENTRIES for name in case.operators}
    assert sorted(set(public_operators()) - named) == []


def test_the_manual_lists_the_operators_as_they_are():
    assert set(_manual.notes()) <= set(public_operators())
    assert _manual.PAGE.read_text(encoding="utf-8") == _manual.page(), "Run `make docs`."


@pytest.mark.filterwarnings("ignore:.*pairs every row with every other")
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=f"{family}-{case}") for family, case in ENTRIES]
)
def test_entry(case, request):
    full = request.config.getoption("full")
    for trial in plans.every_trial(case) if full else plans.sampled_trials(case, SHARES[case]):
        checks.run(case, trial)
