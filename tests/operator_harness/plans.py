"""Which trials an entry gets: all of them, or a seeded sample that covers every mode."""

import itertools
from collections import Counter, defaultdict

from operator_harness import references
from operator_harness.checks import Trial
from operator_harness.executions import EXECUTIONS, MODES
from operator_harness.references import LAYOUTS, ORDER, PRECISE_ORDER, is_inexact

PRECISIONS = ("float64", "float32")


def _subsets(items):
    """Return the subsets that have members, with the whole first."""
    sizes = range(len(items), 0, -1)
    return [subset for size in sizes for subset in itertools.combinations(items, size)] or [()]


def _axes(case, check):
    """Return the precisions, chosen inputs and layouts of a check. Each list has its best first."""
    moving = references.differentiable(case)
    problem = references.problem_of(case, "equal", moving)
    precisions = PRECISIONS if any(map(is_inexact, problem.arrays)) else PRECISIONS[:1]
    layouts = list(LAYOUTS) if case.elementwise else ["equal"]
    if check == "derivatives":
        return precisions, _subsets(moving) if problem.smooth else [moving], layouts
    if check == "vmap":
        return precisions, _subsets(range(len(case.inputs))), ["equal", "empty"]
    if check == "taylor":
        return precisions, _subsets(moving) if problem.smooth else [], layouts[:1]
    single = case.elementwise and problem.smooth and len(problem.values) == 1
    # The gradient of a complex function is not its derivative.
    real = all(array.dtype.kind != "c" for array in (*problem.arrays, *problem.values))
    return (
        precisions,
        [moving] if single and (real or check == "precise_forward") else [],
        ["equal"],
    )


def _order(check):
    return PRECISE_ORDER if check.startswith("precise") else ORDER


def every_trial(case):
    """Return each mode with every combination of the other axes."""
    trials = [
        Trial("derivatives", execution, *rest, ORDER)
        for execution in MODES
        for rest in itertools.product(*_axes(case, "derivatives"))
    ]
    for check, executions in _OTHERS.items():
        axes = _axes(case, check)
        # What these add to the checks above doesn't depend on how the other axes combine.
        for turn in range(max(len(executions), *map(len, axes)) if all(axes) else 0):
            rest = [axis[turn % len(axis)] for axis in axes]
            trials.append(Trial(check, executions[turn % len(executions)], *rest, _order(check)))
    return trials


_OTHERS = {
    "derivatives": ("open rows", "saved", "respelled"),
    "vmap": ("native", "eager", "numpy"),
    "taylor": ("eager", "native"),
    "precise_forward": MODES,
    "precise_reverse": MODES,
}


def share_out(entries):
    """Return, for each entry, its place among those about the same operator, and their number.

    An entry is about the rarest operator that it names, and any that no other entry is about.
    """
    named = Counter(name for _, case in entries for name in set(case.operators))
    groups = defaultdict(list)
    for family, case in entries:
        groups[min(case.operators, key=named.get, default=family)].append(case)
    for _, case in entries:
        for name in case.operators:
            groups.setdefault(name, [case])
    shares = defaultdict(list)
    for group in groups.values():
        for place, case in enumerate(group):
            shares[case].append((place, len(group)))
    return shares


#: What each operator is put through, by one of its entries or another.
DUTIES = [("derivatives", execution) for execution in EXECUTIONS]
DUTIES += [("vmap", "eager"), ("taylor", "eager")]


def duties_of(shares):
    return {duty for place, count in shares for duty in DUTIES[place % len(DUTIES) :: count]}


def sampled_trials(case, shares):
    """Return an entry's share of the trials that take its operator through every mode."""
    rng = references.generator(str(case), "trials")
    own = sorted(sorted(duties_of(shares)), key=lambda duty: (duty[0], rng.random()))
    if not any(check == "derivatives" for check, _ in own):
        own.insert(0, DUTIES[0])
    own += [("precise_forward", "eager"), ("precise_reverse", "numpy")]
    trials = []
    for check, execution in own:
        axes = _axes(case, check)
        if not all(axes):
            continue
        # The first trial is the sharpest, and the others step through every axis at once.
        turn = len(trials) * (not check.startswith("precise"))
        rest = [axis[turn % len(axis)] for axis in axes]
        order = int(rng.integers(1, ORDER)) if trials and check == "derivatives" else _order(check)
        trials.append(Trial(check, execution, *rest, order))
    return trials
