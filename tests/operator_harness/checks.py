"""One trial of an entry: run it in gradatim, and compare."""

import re
from typing import NamedTuple

import numpy as np

import gradatim as gd
from operator_harness import references
from operator_harness.executions import EXECUTIONS
from operator_harness.references import PRECISE_ORDER, flattened, in_precision, is_inexact

#: The error allowed in a value, in units of the last place of the largest entry.
VALUE_ULPS = 64
#: The error allowed in a derivative, relative to the largest entry.
TOLERANCES = {"float32": 2e-4, "float64": 1e-10}
#: Which of two examples each row of a batch is. It fills more than one vector.
BATCH = [0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 0]


class Trial(NamedTuple):
    check: str
    execution: str
    precision: str
    #: The positions of the inputs that are not frozen, or under `vmap` that are mapped.
    chosen: tuple
    layout: str
    order: int


def _outputs(case, xs):
    # Copies, since an entry may write to its inputs.
    results = case.on(gd)(*[gd.asarray(x, copy=True) for x in xs])
    return [gd.asarray(y) for y in flattened(results)]


def _with(xs, positions, replacements):
    replaced = dict(zip(positions, replacements, strict=True))
    return [replaced.get(i, x) for i, x in enumerate(xs)]


def _leaves(xs):
    return [gd.to_tensor(x, stop_gradient=False) for x in xs]


def _real(x):
    return gd.real(x) if x.dtype.kind == "c" else x


def _inner(gradient, direction):
    """Return the terms of the derivative along `direction`, by PyTorch's convention."""
    return _real((gd.conj(gradient) if gradient.dtype.kind == "c" else gradient) * direction)


def _loss(problem, outputs, weights):
    smooth = [outputs[i] for i in problem.smooth]
    kept = [
        y if f.all() else gd.where(f, y, 0) for y, f in zip(smooth, problem.finite, strict=True)
    ]
    terms = [((_real(y * w) + 2) ** 3).sum() for y, w in zip(kept, weights, strict=True)]
    return sum(terms[1:], terms[0])


def _gradients(execution, y, xs):
    found = [None] * len(xs) if y.stop_gradient else execution.gradients([y], xs)
    return [gd.zeros_like(x) if g is None else g for g, x in zip(found, xs, strict=True)]


def _run(trial, function, arrays):
    arrays = gd.tree.map(lambda array: in_precision(array, trial.precision), arrays)
    return EXECUTIONS[trial.execution].run(lambda nest: function(*nest), arrays)


def _assert_close(what, found, expected, allowed):
    with np.errstate(invalid="ignore"):
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        if not np.all(same | (np.abs(found - expected) <= allowed)):
            raise AssertionError(f"{what}: got\n{found}\nexpected\n{expected}\n± {np.max(allowed)}")


def _assert_types(what, found, shapes, dtypes):
    types, expected = [(y.shape, y.dtype) for y in found], list(zip(shapes, dtypes, strict=True))
    assert types == expected, f"{what}: got the types {types}, expected {expected}"


def _coarsest(trial, arrays):
    single = any(is_inexact(y) and np.finfo(y.dtype).bits == 32 for y in arrays)
    return "float32" if single else trial.precision


def _assert_values(trial, found, expected, dtypes):
    _assert_types("values", found, [y.shape for y in expected], dtypes)
    for y, exact in zip(found, expected, strict=True):
        if is_inexact(exact):
            size = np.abs(exact).max(initial=1, where=np.isfinite(exact))
            eps = np.finfo(_coarsest(trial, [y])).eps
            _assert_close("values", y, exact, VALUE_ULPS * eps * size)
        else:
            assert np.array_equal(y, exact), f"values: got\n{y}\nexpected\n{exact}"


def _assert_tangents(what, trial, problem, found, expected, errors):
    dtypes = problem.dtypes(trial.precision)
    shapes = [problem.values[i].shape for i in problem.smooth]
    _assert_types(what, found, shapes, [dtypes[i] for i in problem.smooth])
    pairs = zip(found, problem.finite, strict=True)
    flat = np.concatenate([np.where(finite, y, 0).ravel() for y, finite in pairs])
    size = np.abs(expected[:-1]).max(initial=1)
    allowed = errors[:-1].real + TOLERANCES[_coarsest(trial, found)] * size
    _assert_close(what, flat, expected[:-1], allowed)


def _assert_gradients(what, trial, problem, found, order):
    like = [in_precision(problem.arrays[i], trial.precision) for i in problem.moving]
    _assert_types(what, found, [x.shape for x in like], [x.dtype for x in like])
    pairs = zip(found, problem.directions[order - 1], strict=True)
    terms = np.concatenate([(np.conj(g) * d).real.ravel() for g, d in pairs])
    expected, errors = problem.mixed(order)
    tolerance = TOLERANCES[_coarsest(trial, problem.values)] * (1 + np.abs(terms).sum())
    _assert_close(what, terms.sum(), expected[-1].real, errors[-1] + tolerance)


def _smooth_part(problem, xs):
    def function(*moved):
        outputs = _outputs(problem.case, _with(xs, problem.moving, moved))
        return [outputs[i] for i in problem.smooth]

    return function


def derivatives(case, trial):
    """The values, and each order of derivative in forward and in reverse mode."""
    problem = references.problem_of(case, trial.layout, trial.chosen)
    execution = EXECUTIONS[trial.execution]

    def function(xs, directions, weights):
        moved = _leaves(xs[i] for i in problem.moving)
        outputs = _outputs(case, _with(xs, problem.moving, moved))
        if not problem.smooth:
            return outputs, [], []
        y, reverse = _loss(problem, outputs, weights), []
        for direction in directions:
            reverse.append(_gradients(execution, y, moved))
            terms = [_inner(g, d).sum() for g, d in zip(reverse[-1], direction, strict=True)]
            y = sum(terms[1:], terms[0])
        forward = execution.tangents(_smooth_part(problem, xs), moved, directions)
        return gd.func.stop_gradient((outputs, forward, reverse))

    arrays = problem.arrays, problem.directions[: trial.order], problem.weights
    values, forward, reverse = _run(trial, function, arrays)
    _assert_values(trial, values, problem.values, problem.dtypes(trial.precision))
    if _coarsest(trial, problem.values) == "float64":
        assert problem.vagueness() < 0.01, "The reference is not smooth at any sample input."
    for order, (tangents, gradients) in enumerate(zip(forward, reverse, strict=True), 1):
        _assert_tangents(f"forward, order {order}", trial, problem, tangents, *problem.mixed(order))
        _assert_gradients(f"reverse, order {order}", trial, problem, gradients, order)


def taylor(case, trial):
    """Each order along one direction, from the Taylor planner."""
    problem = references.problem_of(case, trial.layout, trial.chosen)

    def function(xs, direction):
        smooth, moved = _smooth_part(problem, xs), [xs[i] for i in problem.moving]
        return gd.func.taylor(lambda point: smooth(*point), moved, trial.order, direction)[1:]

    for n, found in enumerate(_run(trial, function, (problem.arrays, problem.directions[0]))):
        _assert_tangents(f"Taylor, order {n + 1}", trial, problem, found, *problem.line((1,))[:, n])


def vmap(case, trial):
    """The values and the gradients of each example, with the other inputs shared."""
    moving, mapped = references.differentiable(case), trial.chosen
    layout = "equal" if trial.layout == "empty" else trial.layout
    batch = [] if trial.layout == "empty" else BATCH
    first = references.problem_of(case, layout, moving)
    pair = first, references.neighbour_of(case, layout, moving, mapped)

    def stacked(parts):
        return [np.stack(both)[batch] for both in zip(*parts, strict=True)]

    def one(xs, weights):
        def loss(moved):
            outputs = _outputs(case, _with(xs, moving, moved))
            return _loss(first, outputs, weights), outputs

        if not first.smooth:
            return [], _outputs(case, xs)
        return gd.func.grad(loss, has_aux=True)([xs[i] for i in moving])

    batches = stacked(problem.arrays for problem in pair)
    xs = _with(first.arrays, mapped, [np.moveaxis(batches[i], 0, -1) for i in mapped])
    axes = [-1 if i in mapped else None for i in range(len(xs))]
    function = gd.func.vmap(one, (axes, 0), axis_size=len(batch))
    gradients, values = _run(trial, function, (xs, stacked(problem.weights for problem in pair)))
    expected = stacked(problem.values for problem in pair)
    _assert_values(trial, values, expected, first.dtypes(trial.precision))
    assert all(len(gradient) == len(batch) for gradient in gradients)
    for row, which in enumerate(batch if first.smooth else []):
        found = [gradient[row] for gradient in gradients]
        _assert_gradients(f"the gradient of example {row}", trial, pair[which], found, 1)


def _precise(case, trial, derive):
    arrays, direction, series = references.precise_series(case)
    # An entry's own points are chosen for double precision.
    count = len(arrays[0]) - len(case.points) * (trial.precision == "float32")
    arrays, direction = gd.tree.map(lambda x: x[:count], (arrays, direction))
    moving = references.differentiable(case)

    def function(xs, direction):
        def f(*moved):
            return _outputs(case, _with(xs, moving, moved))[0]

        return gd.func.stop_gradient(derive(f, _leaves(xs[i] for i in moving), direction))

    sizes = np.abs(series[:, :count])
    tolerance = 10 * TOLERANCES[trial.precision]
    for n, found in enumerate(_run(trial, function, (arrays, direction))):
        # Where a derivative passes through zero, its neighbours say how large its terms are.
        nearby = sizes[max(n - 2, 1) : n + 2].max(axis=0) + 1e-20 * sizes.max(axis=0)
        allowed = tolerance * (sizes[n] + 1e-3 * nearby) + np.finfo(trial.precision).tiny
        _assert_close(f"order {n} at {arrays}", found, series[n, :count], allowed)


def precise_forward(case, trial):
    """Six orders of an elementwise entry against mpmath, entry by entry, in Taylor mode."""
    _precise(case, trial, lambda f, xs, d: gd.func.taylor(lambda p: f(*p), xs, PRECISE_ORDER, d))


def precise_reverse(case, trial):
    """The same by nested gradients."""

    def derive(f, xs, direction):
        series = [f(*xs)]
        for _ in range(PRECISE_ORDER):
            gradients = _gradients(EXECUTIONS[trial.execution], series[-1], xs)
            terms = [g * d for g, d in zip(gradients, direction, strict=True)]
            series.append(sum(terms[1:], terms[0]))
        return series

    _precise(case, trial, derive)


CHECKS = {f.__name__: f for f in (derivatives, taylor, vmap, precise_forward, precise_reverse)}


def run(case, trial):
    try:
        CHECKS[trial.check](case, trial)
    except Exception as error:
        if not _is_a_documented_refusal(case, trial, error):
            error.add_note(f"in {trial}")
            raise


def _is_a_documented_refusal(case, trial, error):
    if trial.execution == "saved" and "draws random numbers" in str(error):
        return any(name.startswith("random.") or "dropout" in name for name in case.operators)
    if trial.execution == "open rows" and re.search(r"\bn\d|don't fit the program", str(error)):
        return isinstance(error, TypeError | ValueError)
    traced = trial.execution != "eager" or trial.check == "vmap"
    return case.data_dependent and traced and isinstance(error, TypeError)
