import dataclasses
import functools

import numpy as np
import pytest
import sympy
from random_programs import generated
from static_programs import assert_close, assert_every_spelling_gives, names, run, variable

import gradatim as gd
from gradatim.static import data, forward_grad, gradients

MIXES = {
    "reverse": [gradients] * 6,
    "forward": [forward_grad] * 6,
    "mixed": [gradients, forward_grad, forward_grad, gradients, forward_grad, gradients],
}
FUNCTIONS = {
    "exp": lambda m, x: m.exp(x),
    "log": lambda m, x: m.log(x),
    "sqrt": lambda m, x: m.sqrt(x),
    "sin": lambda m, x: m.sin(x),
    "cos": lambda m, x: m.cos(x),
    "tanh": lambda m, x: m.tanh(x),
    "add, subtract, negative, positive": lambda m, x: (+x) + 2 - (-x),
    "multiply": lambda m, x: x * x * x,
    "divide": lambda m, x: x / (1 + x),
    "square": lambda m, x: gd.square(x) if m is gd else x**2,
    "abs": lambda m, x: abs(-x) ** 3,
    "constant power": lambda m, x: x**2.5,
    "constant base": lambda m, x: 2**x,
    "pow": lambda m, x: x**x,
}


def derivatives(y, x, steps):
    found = [y]
    for step in steps:
        found += step([found[-1]], [x])
    return found[1:]


@functools.cache
def by_sympy(name, points):
    t = sympy.Symbol("t", positive=True)
    terms = [FUNCTIONS[name](sympy, t)]
    for _ in range(6):
        terms.append(terms[-1].diff(t))
    return [[float(term.evalf(30, subs={t: point})) for point in points] for term in terms[1:]]


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("mix", MIXES)
def test_third_derivative_of_a_power_and_fourth_of_a_root(program, switch, mix, backend):
    x = variable("x", [1])
    third = derivatives(x**4, x, MIXES[mix][:3])[-1]
    fourth = derivatives(gd.sqrt(x**5 + x**4), x, MIXES[mix][:4])[-1]
    assert_close(run(program, [third, fourth], backend, x=[2.0]), [[48], [-0.27263762711]], 1e-10)


@pytest.mark.parametrize("mix", ["reverse", "forward"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_six_orders_of_each_elementwise_operator_match_sympy(program, switch, name, mix):
    x, points = variable("x", [None]), (0.7, 1.9)
    found = derivatives(FUNCTIONS[name](gd, x), x, MIXES[mix])
    assert_close(run(program, found, x=points), by_sympy(name, points), 1e-9)


@pytest.mark.parametrize("mix", MIXES)
def test_kinks_and_the_branch_not_taken(program, switch, mix):
    x = variable("x", [None])
    found = derivatives(gd.where(x > 0, gd.sqrt(x), x * x), x, MIXES[mix][:2])
    found += derivatives(abs(x), x, MIXES[mix][:1])
    expected = [[-2, 0, 0.25], [2, 2, -1 / 32], [-1, 0, 1]]
    assert_every_spelling_gives(program, found, expected, x=[-1.0, 0.0, 4.0])


@pytest.mark.parametrize("step", [gradients, forward_grad])
def test_equal_values_are_not_one_variable(program, switch, step):
    x = variable("x", [2])
    a, b = 2 * x, 2 * x
    y = a * b * x.detach()
    gd.prim.orig2prim()
    assert_every_spelling_gives(program, step([y], [a]), [[2, 18]], x=[1.0, 3.0])


@pytest.mark.parametrize("step", [gradients, forward_grad])
def test_stop_gradient_cuts_the_graph_after_the_fact(program, switch, step):
    x = variable("x", [2])
    h = x * x
    y = h * x
    h.stop_gradient = True
    assert_every_spelling_gives(program, step([y], [x]), [[1, 9]], x=[1.0, 3.0])


def test_seeds_weight_the_derivatives_and_may_have_rows_of_their_own(program, switch):
    x, v = variable("x", [None]), data("v", [None])
    found = gradients(x * x, x, v) + forward_grad(x * x, x, v) + gradients(x * x, x, np.ones(2))
    assert_every_spelling_gives(program, found, [[2, -12], [2, -12], [2, 6]], x=[1, 3], v=[1, -2])
    with pytest.raises(ValueError, match=r"x \(2,\), v \(1,\)"):
        run(program, found, x=[1, 3], v=[1])


def test_an_input_that_no_gradient_reaches_gets_none(program, switch):
    x, y, z = (variable(name, []) for name in "xyz")
    h = x * y
    dx, dy, dz = gradients([h * x + y], [x, y, z], no_grad_set={h, y})
    assert dy is None
    assert dz is None
    assert run(program, [dx], x=2.0, y=5.0) == [10]


@pytest.mark.parametrize("why", ["frozen", "in no_grad_set", "not asked for", None])
def test_matmul_grad_has_outputs_only_for_what_is_wanted(program, without_prim, why):
    x, w = variable("x", [4, 3]), variable("w", [3, 2])
    w.stop_gradient = why == "frozen"
    inputs = [x, w] if why in (None, "in no_grad_set") else [x]
    gradients([x @ w], inputs, no_grad_set=[w] if why == "in no_grad_set" else None)
    (backward,) = [op for op in program.ops if op.type == "matmul_grad"]
    assert [type.shape for type in backward.outputs] == [(4, 3)] + [(3, 2)] * (why is None)


def test_the_switch_chooses_between_primitives_and_operator_vjps(program, switch):
    x = variable("x", [3])
    gradients([gd.exp(x)], [x])
    if gd.prim.prim_enabled():
        assert names(program) == ["exp_p", "broadcast_p"]
    else:
        assert names(program) == ["exp", "broadcast_to", "exp_grad", "positive"]


def test_the_switch_may_change_between_orders(program, without_prim):
    x = variable("x", [None])
    found = [x**5]
    for flip in [gd.prim.enable_prim, gd.prim.disable_prim] * 2:
        flip()
        found += gradients(found[-1], x)
    assert_every_spelling_gives(program, found, [[32], [80], [160], [240], [240]], x=[2.0])


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("optimizer", [gd.optim.SGD, gd.optim.Adam])
def test_minimize_follows_eager_training(switch, optimizer, backend, rng):
    points, *starts = (rng.normal(size=shape) / 3 for shape in [(2, 20), (20, 2), (2,)])

    def norm(x, w, b):
        return gd.sqrt(gd.sum(gd.tanh(x @ w + b) ** 2))

    eager, shared = ([gd.nn.Parameter(start) for start in starts] for _ in range(2))
    eager_optimizer, static_optimizer = optimizer(eager, lr=0.01), optimizer(shared, lr=0.01)
    with gd.static.program_guard(gd.static.Program()) as program:
        loss = norm(data("x", [2, 20]), *shared)
        static_optimizer.minimize(loss)
    assert_close([w.numpy() for w in shared], starts)
    executor = gd.static.Executor(backend)
    for step in range(12):
        eager_optimizer.lr = static_optimizer.lr = 0.01 / (1 + step)
        expected = norm(points, *eager)
        eager_optimizer.minimize(expected)
        assert_close(executor.run(program, {"x": points}, [loss]), [expected.numpy()], 1e-9)
    assert_close([w.numpy() for w in shared], [w.numpy() for w in eager], 1e-9)


def test_minimize_passes_through_a_forward_derivative(switch):
    w = gd.nn.Parameter(np.array(3.0))
    with gd.static.program_guard(gd.static.Program()) as program:
        x = variable("x", [None])
        (slope,) = forward_grad((w * x) ** 2, x)
        gd.optim.SGD([w], lr=0.5).minimize(slope.mean())
    run(program, [], x=[1.0, 2.0])
    assert w.item() == 3 - 0.5 * (4 * 3 * 1.5)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.filterwarnings("ignore:.*pairs every row")
def test_random_nested_gradients_match_eager_mode(switch, seed):
    source = dataclasses.replace(generated(seed, "assorted"), dtype="float64")
    function, arrays = source.function(), source.arrays()
    expected = [y.numpy() for y in gd.tree.leaves(function(*map(gd.to_tensor, arrays.values())))]
    with gd.static.program_guard(gd.static.Program()) as program:
        inputs = [gd.static.data(name, x.shape, x.dtype) for name, x in arrays.items()]
        results = gd.tree.leaves(function(*inputs))
    assert_every_spelling_gives(program, results, expected, 1e-8, **arrays)


def test_calculus_and_function_transforms_work_in_a_program(program, switch, rng):
    x, points = variable("x", [3, 2]), rng.normal(size=(3, 2))
    found = [
        gd.calculus.laplacian(gd.sin(x).sum(axis=1), x),
        gd.func.grad(lambda a: gd.sin(a).sum())(x),
    ]
    expected = [-np.sin(points).sum(axis=1), np.cos(points)]
    assert_every_spelling_gives(program, found, expected, x=points)


def test_forward_mode_refuses_a_layer_that_has_only_a_backward_rule(program):
    class Double(gd.PyLayer):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    x = variable("x", [1])
    y = Double.apply(x)
    with pytest.raises(TypeError, match="only a backward rule"):
        forward_grad(y, x)
    assert_close(run(program, gradients(y, x), x=[1.0]), [[2]])


@pytest.mark.parametrize("step", [gradients, forward_grad])
def test_bad_arguments_are_named_and_change_nothing(program, step):
    with gd.static.program_guard(gd.static.Program()):
        foreign = variable("x", [2])
    x, frozen = variable("x", [2]), data("frozen", [2])
    y, flag = gd.sin(x * frozen), x > 0
    before = str(program)
    for error, message, arguments in [
        (ValueError, r"inputs\[0\].*another program", ([y], [foreign])),
        (ValueError, r"inputs\[1\].*stop_gradient", ([y], [x, frozen])),
        (TypeError, r"inputs\[0\] must be a variable", ([y], ["x"])),
        (TypeError, "bool.*no derivative", ([flag], [x])),
        (ValueError, "empty", ([], [x])),
        (ValueError, "2 entries, not 1", ([y], [x], [None, None])),
        (ValueError, r"\[1\] must have the shape \(2,\)", ([y, y], [x, x], [None, np.ones(3)])),
    ]:
        with pytest.raises(error, match=message):
            step(*arguments)
        assert str(program) == before


def test_derivatives_need_a_guard():
    x = gd.to_tensor(1.0, stop_gradient=False)
    with pytest.raises(RuntimeError, match="program_guard"):
        gradients(x * x, x)


@pytest.mark.parametrize("derivative", [gradients, forward_grad])
def test_a_feed_that_was_used_before_its_history_began_is_refused(derivative):
    with gd.static.program_guard(gd.static.Program()) as program:
        x = data("x", [], "float64")
        square, positive = x * x, x > 0
        x.stop_gradient = False
        with pytest.raises(ValueError, match="before computing from it"):
            derivative(square + x, x)
        found = derivative(gd.where(positive, x * x, 0), x)
    assert run(program, found, x=3.0) == [6]
