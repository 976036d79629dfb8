"""The expected lines are those that Python's own loops, branches and `print` would give."""

import threading

import numpy as np
import pytest

import gradatim as gd
from gradatim import func
from gradatim.control import passes, running


@pytest.fixture
def lines(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def test_each_call_prints_in_order_though_nothing_is_returned(mode, lines):
    @mode
    def show(x, rate):
        gd.print("twice", 2 * x, {"rate": rate, "n": [len(x), None]})
        gd.print()
        for _ in range(2):
            gd.print("same")

    for n in (2, 2, *range(4, 14)):
        show(np.ones(n), n / 8)
        first = f"twice {np.full(n, 2.0)} {{'rate': {n / 8}, 'n': [{n}, None]}}"
        assert lines() == [first, "", "same", "same"]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_engines_print(backend, lines):
    def run(x):
        gd.print("start", x)
        return func.fori_loop(0, 2, lambda i, x: (gd.print(i, x), 2 * x)[1], x)

    compiled = gd.jit(run, backend=backend)
    assert [compiled(np.float32(x)).item() for x in (1, 3)] == [4, 12]
    assert lines() == ["start 1.0", "0 1.0", "1 2.0", "start 3.0", "0 3.0", "1 6.0"]


def halvings(x):
    def step(x):
        func.cond(x > 2, lambda: gd.print("large", x), lambda: None)
        gd.print("step", x)
        return x / 2

    gd.print("start")
    y = func.while_loop(lambda x: (gd.print("test", x), x > 1)[1], step, x)
    gd.print("end", y)
    return y * y


HALVINGS = ["start", "test 3.0", "large 3.0", "step 3.0", "test 1.5", "step 1.5", "test 0.75"]


@pytest.mark.parametrize(
    ("transform", "value"),
    [
        (lambda f: f, 9 / 16),
        (func.grad, 3 / 8),
        (func.hessian, 1 / 8),
        (lambda f: func.derivative(f, 2), 1 / 8),
        (func.laplacian, 1 / 8),
        (lambda f: func.grad(func.checkpoint(f)), 3 / 8),
    ],
)
def test_loops_and_branches_print_once_under_any_derivative(transform, value, mode, lines):
    run = mode(transform(halvings))
    for _ in range(2):
        assert run(np.array(3.0)).item() == value
        assert lines() == [*HALVINGS, "end 0.75"]


def test_steps_that_are_computed_again_print_nothing(monkeypatch, lines):
    monkeypatch.setattr(passes, "BUDGET_BYTES", 0)
    monkeypatch.setattr(running, "BUDGET_BYTES", 0)

    def last(x):
        return func.fori_loop(0, 30, lambda i, x: (gd.print(i), gd.sin(x))[1], x)

    gd.jit(func.value_and_grad(last))(1.0)
    assert lines() == list(map(str, range(30)))


def test_a_backward_pass_from_outside_prints_nothing(lines):
    x = gd.variable(3.0)
    assert gd.grad(gd.jit(halvings)(x), x)[0].item() == 3 / 8
    assert lines() == [*HALVINGS, "end 0.75"]


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_each_example_prints_its_own_lines(chunk_size, mode, lines):
    def run(x):
        gd.print("before")
        func.vmap(halvings, chunk_size=chunk_size)(x)
        gd.print("after")

    mode(run)(np.array([0.5, 3.0, 1.25]))
    first, *middle, last = lines()
    others = ["start", "test 0.5", "end 0.5"]
    others += ["start", "test 1.25", "step 1.25", "test 0.625", "end 0.625"]
    assert (first, last) == ("before", "after")
    assert sorted(middle) == sorted([*HALVINGS, "end 0.75", *others])


def test_nested_maps_print_every_entry(mode, lines):
    mode(func.vmap(func.vmap(gd.print)))(np.arange(6).reshape(2, 3))
    assert sorted(lines()) == list("012345")


def test_a_training_step_prints_its_loss_and_a_gradient(mode, lines):
    w = gd.nn.Parameter(4.0)
    optimizer = gd.optim.SGD([w], lr=0.25)

    @mode
    def step():
        y = +w
        y.register_hook(lambda g: gd.print("gradient", g))
        gd.print("loss", optimizer.minimize(y * y), "now", w)

    step(), step()
    assert lines() == ["gradient 8.0", "loss 16.0 now 2.0", "gradient 4.0", "loss 4.0 now 1.0"]


def test_a_function_with_a_rule_of_its_own_prints_once(mode, lines):
    square = func.custom_jvp(lambda x: (gd.print("at", x), x * x)[1])
    square.defjvp(lambda xs, ts: (xs[0] * xs[0], 2 * xs[0] * ts[0]))
    assert mode(func.grad(square))(np.array(3.0)).item() == 6
    assert lines() == ["at 3.0"]


def test_threads_lose_no_line(monkeypatch):
    seen = []
    monkeypatch.setattr("builtins.print", lambda value, flush: seen.append(int(value)))
    show = gd.jit(lambda x: func.fori_loop(0, 5, lambda i, _: gd.print(x + i), None))
    threads = [
        threading.Thread(target=lambda k=k: [show(np.array(k + 5 * j)) for j in range(20)])
        for k in (0, 100, 200)
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(seen) == list(range(300))


def test_a_static_program_prints_in_each_run(lines):
    program = gd.static.Program()
    with gd.static.program_guard(program):
        x = gd.static.data("x", [], "float64")
        gd.print("x is", x)
        y = 2 * x
    for value in (1.0, 2.0):
        gd.static.Executor().run(program, {"x": value}, [y])
    assert lines() == ["x is 1.0", "x is 2.0"]


def test_an_operator_refuses_to_print():
    with pytest.raises(TypeError, match="can't be used in the operator noisy"):

        @gd.operator
        def noisy(x):
            gd.print(x)
            return x

        noisy(gd.ones(2))
