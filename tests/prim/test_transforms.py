import itertools
import random

import numpy as np
import pytest
from static_programs import assert_close, assert_every_spelling_gives, names, run, variable

import gradatim as gd
from gradatim.ir import check, graph_of
from gradatim.prim import linearize, orig2prim, prim2orig, transpose
from gradatim.static import data

X = np.array([0.3, -1.2, 2.0])


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, ["tanh_p", "mul_p", "exp_p"]),
        ({"blacklist": ["tanh", "matmul_grad"]}, ["tanh", "mul_p", "exp_p"]),
        ({"whitelist": ["tanh"]}, ["tanh_p", "square", "exp"]),
        ({"whitelist": []}, ["tanh", "square", "exp"]),
        ({"whitelist": ["tanh", "exp"], "blacklist": ["tanh"]}, ["tanh", "square", "exp_p"]),
    ],
)
def test_orig2prim_follows_its_lists(program, lists, expected):
    y = gd.exp(gd.square(gd.tanh(data("x", [3]))))
    orig2prim(**lists)
    assert names(program) == expected
    assert_close(run(program, [y], x=X), [np.exp(np.tanh(X) ** 2)])


def test_prim2orig_follows_its_blacklist(program):
    y = gd.exp(gd.square(data("x", [3])))
    orig2prim()
    prim2orig(blacklist=["exp_p"])
    assert names(program) == ["multiply", "exp_p"]
    assert_close(run(program, [y], x=X), [np.exp(X**2)])


def test_a_users_operator_can_be_listed(program):
    @gd.operator
    def cube(x):
        return x * x * x

    cube(gd.sin(data("x", [3])))
    orig2prim(blacklist=["cube"])
    assert names(program) == ["sin_p", "cube"]


def test_an_unknown_name_is_named_and_changes_nothing(program):
    gd.tanh(data("x", [3]))
    for transform, lists, message in [
        (orig2prim, {"blacklist": ["tanhh"]}, "blacklist.*'tanhh'.*'tanh'"),
        (orig2prim, {"whitelist": ["tanh_p"]}, "whitelist.*no operator 'tanh_p'"),
        (prim2orig, {"blacklist": ["tanh"]}, "no primitive 'tanh'.*'tanh_p'"),
    ]:
        with pytest.raises(ValueError, match=message):
            transform(**lists)
    assert names(program) == ["tanh"]


def test_an_executor_runs_the_program_as_it_is_spelled_now(program):
    x, executor, compiled = variable("x", [1]), gd.static.Executor("numpy"), []
    (dx,) = gd.static.gradients(gd.tanh(x), x)
    compile = executor._compile
    executor._compile = lambda graph: compiled.append(gd.ir.Program(graph)) or compile(graph)
    for _ in range(2):
        np.testing.assert_allclose(executor.run(program, {"x": [30]}, dx), np.cosh(30.0) ** -2)
        prim2orig()
    assert ["sech2_p" in names(each) for each in compiled] == [True, False]


@pytest.mark.parametrize("between", [*itertools.product([list, orig2prim, prim2orig], repeat=3)])
def test_the_transforms_compose_in_any_order(program, between):
    x = variable("x", [None])
    y = gd.sin(x) * x
    between[0]()
    xs_dot, ys_dot = linearize([x], [y])
    between[1]()
    _, (first,) = transpose(ys_dot, xs_dot)
    between[2]()
    _, (second,) = transpose(*reversed(linearize([x], [first])))
    check(graph_of(program))
    expected = [X * np.sin(X), np.sin(X) + X * np.cos(X), 2 * np.cos(X) - X * np.sin(X)]
    assert_every_spelling_gives(program, [y, first, second], expected, x=X)


@pytest.mark.parametrize("retain_fwd", [False, True])
def test_transpose_removes_the_tangents_unless_asked_not_to(program, retain_fwd):
    x, v, w = variable("x", [3]), data("v", [3]), data("w", [3])
    xs_dot, ys_dot = linearize([x], [gd.sin(x)], [v])
    ys_bar, xs_bar = transpose(ys_dot, [v], [w], retain_fwd=retain_fwd)
    assert xs_dot[0] is v
    assert ys_bar[0] is w
    assert names(program) == ["sin_p", "cos_p", "mul_p"] + ["mul_p"] * retain_fwd
    assert_close(run(program, xs_bar, x=X, w=X), [np.cos(X) * X])
    if retain_fwd:
        assert_close(run(program, ys_dot, x=X, v=X), [np.cos(X) * X])
    else:
        with pytest.raises(ValueError, match="retain_fwd"):
            run(program, ys_dot, x=X, v=X)


def test_a_transposed_tangent_needs_no_feed_even_for_its_rows(program):
    x, v = variable("x", [None]), data("v", [None])
    _, ys_dot = linearize([x], [gd.sin(x)], [v])
    _, xs_bar = transpose(ys_dot, [v])
    assert_every_spelling_gives(program, xs_bar, [np.cos(X)], x=X)


def test_a_transpose_can_be_transposed(program, rng):
    matrix, v, w = rng.normal(size=(2, 3)), variable("v", [3]), data("w", [2])
    ys_bar, xs_bar = transpose([matrix @ (v / 4) - v[:2]], [v], [w])
    _, back = transpose(xs_bar, ys_bar, [X], retain_fwd=True)
    whole = matrix / 4 - np.eye(2, 3)
    assert_every_spelling_gives(program, xs_bar + back, [X[:2] @ whole, whole @ X], w=X[:2])


def test_what_is_not_connected_has_zero_derivatives(program):
    x, z = variable("x", [3]), variable("z", [3])
    xs_dot, ys_dot = linearize([x, z], [x * x, gd.ones(2)])
    _, xs_bar = transpose(ys_dot, xs_dot, retain_fwd=True)
    assert_every_spelling_gives(program, ys_dot + xs_bar, [2 * X, [0, 0], 2 * X, 0 * X], x=X)


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (gd.sin, "sin_p"),
        (lambda v: v * v, "mul_p"),
        (lambda v: v + 1, "add_p"),
        (lambda v: 1 / v, "div_p"),
        (abs, "abs_p"),
        (lambda v: v * v.detach(), "stop_gradient_p"),
        (lambda v: gd.concat([v, gd.ones(1)]), "concat_p"),
        (lambda v: gd.ones(3), "isn't zero"),
    ],
)
def test_transpose_refuses_what_is_not_linear_and_changes_nothing(program, function, culprit):
    v = variable("v", [3])
    y = function(v)
    before = str(program)
    with pytest.raises(TypeError, match=f"not linear.*{culprit}"):
        transpose([y], [v])
    assert str(program) == before


STEPS = [
    lambda a, b: gd.tanh(a) * b,
    lambda a, b: a / (2 + gd.cos(b)),
    lambda a, b: gd.where(a > 0.1, gd.sqrt(a), b),
    lambda a, b: a - b.mean(axis=0),
    lambda a, b: gd.sin(a @ (b.T @ a)),
    lambda a, b: gd.concat([a[1:], b[:1]]),
    lambda a, b: gd.stack([a[:, 2], b[::-1, 0], a.sum(axis=1)], axis=1),
    lambda a, b: gd.concat([a[:, ::2], abs(b[:, :1])], axis=1),
    lambda a, b: (1.5 + gd.sin(a)) ** gd.cos(b),
]


@pytest.mark.parametrize("seed", range(15))
def test_transpose_is_the_adjoint_of_linearize(program, switch, seed):
    def function(*values):
        pick, values = random.Random(seed), list(values)
        for _ in range(6):
            values.append(pick.choice(STEPS)(values[-1], pick.choice(values)))
        return values[-1]

    x = variable("x", [None, 3])
    y = function(x)
    xs_dot, ys_dot = linearize([x], [y], [data("v", [None, 3])])
    _, xs_bar = transpose(ys_dot, xs_dot, [data("w", [None, 3])], retain_fwd=True)
    feed = dict(zip("xvw", np.random.default_rng(seed).normal(size=(3, 4, 3)), strict=True))
    jv, jtw = run(program, ys_dot + xs_bar, **feed)
    np.testing.assert_allclose(np.vdot(feed["w"], jv), np.vdot(jtw, feed["v"]), rtol=1e-10)
    ahead, behind = (run(program, [y], x=feed["x"] + h * feed["v"])[0] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(jv, (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-7)
    assert_every_spelling_gives(program, ys_dot + xs_bar, [jv, jtw], 1e-9, **feed)
