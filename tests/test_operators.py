"""Every entry of the table of operators, in every mode. `--full` tries all that is sampled."""

import pytest
from operator_harness import checks, plans
from operator_table import _manual, elementwise, families, public_operators

ENTRIES = [(name, case) for name, family in families().items() for case in family.CASES]
SHARES = plans.share_out(ENTRIES)


def test_every_public_operator_has_an_entry():
    named = {name for _, case in ENTRIES for name in case.operators}
    assert sorted(set(public_operators()) - named) == []


def test_the_sample_takes_every_operator_through_every_mode():
    for name in public_operators():
        done = [plans.duties_of(SHARES[case]) for _, case in ENTRIES if name in case.operators]
        assert set().union(*done) == set(plans.DUTIES), name


@pytest.mark.parametrize("order", [0, 1, 2, 3])
def test_a_small_error_at_any_order_is_caught(order):
    # It has the derivatives of the sine, but for this one order.
    error = f"1e-4 * (x - x.detach()) ** {order}"
    wrong = elementwise(f"xp.sin(x) + {error}", reference="np.sin(x)", precise="mp.sin(x)")
    for check in checks.CHECKS:
        trial = checks.Trial(check, "eager", "float64", (0,), "equal", 3)
        # These two see the values and the first order, and the orders from the first.
        if {"vmap": order < 2, "taylor": order > 0}.get(check, True):
            with pytest.raises(AssertionError, match="expected"):
                checks.run(wrong, trial)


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
