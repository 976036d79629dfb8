"""Loops and branches in native code, against the same code run by Python."""

import functools
import os
import signal
import threading

import numpy as np
import pytest
from unrolled import POINTS, PROGRAMS, Python, assert_close

import gradatim as gd
from gradatim import func
from gradatim.backends import binding
from gradatim.compiler.codegen.kernels import unrolled
from gradatim.control import passes


def with_gradient(f, *args):
    args = list(map(gd.variable, args))
    y = f(*args)
    return [y, *gd.grad(y, args)]


def check(program, *args, expect="", rtol=1e-10):
    compiled = gd.jit(functools.partial(with_gradient, functools.partial(program, func)))
    want = with_gradient(functools.partial(program, Python), *args)
    assert_close(compiled(*args), [y.detach().numpy() for y in want], rtol)
    assert expect in compiled.explain(*args)
    return compiled


@pytest.fixture(params=["in registers", "as kernel calls"])
def lowering(request, monkeypatch):
    if request.param == "as kernel calls":
        monkeypatch.setattr(unrolled, "_MOST_INSTRUCTIONS", -1)
    return request.param


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_lowering_has_the_values_and_gradients_of_python(program, lowering):
    check(program, POINTS[0])


def wave(flow, speed, pulse):
    def step(state, kick):
        before, u = state
        edged = gd.pad(u, ((1, 1), (1, 1)))
        around = edged[:-2, 1:-1] + edged[2:, 1:-1] + gd.roll(u, 1, 1) + gd.roll(u, -2, 1)
        after = 2 * u - before + speed * (around - 4 * u) + kick * gd.cos(9 * speed)
        return (u, after), after[2]

    (_, last), heard = flow.scan(step, (speed, gd.zeros_like(speed)), pulse)
    return gd.sum(gd.sin(heard)) + gd.sum(last * last)


@pytest.mark.parametrize("steps", [16, 23])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_stencil_with_stored_states_and_with_checkpoints(checkpoints, steps, rng, monkeypatch):
    speed, pulse = rng.uniform(0.1, 0.2, (7, 45)), rng.normal(size=steps)
    if checkpoints:
        monkeypatch.setattr(passes, "BUDGET_BYTES", 14 * speed.nbytes)
    compiled = check(wave, speed, pulse, expect="as kernel calls")
    assert "from Python" not in compiled.explain(speed, pulse)


def network_steps(flow, x, w):
    def step(x, _):
        return x + gd.tanh(x @ w) @ w.T / 9, gd.mean(x * x)

    return gd.sum(flow.scan(step, x, None, length=5)[1])


def test_a_network_in_a_loop_at_changing_sizes_on_any_threads(rng):
    w, usual = rng.normal(size=(6, 50)) / 3, gd.get_num_threads()
    compiled = gd.jit(functools.partial(with_gradient, functools.partial(network_steps, func)))
    try:
        for rows, threads in [(900, 1), (901, 3), (1333, 3), (77, 2)]:
            gd.set_num_threads(threads)
            x = rng.normal(size=(rows, 6))
            want = with_gradient(functools.partial(network_steps, Python), x, w)
            assert_close(compiled(x, w), [y.detach().numpy() for y in want])
    finally:
        gd.set_num_threads(usual)


def test_another_count_of_steps_compiles_nothing_for_the_gradient(monkeypatch):
    def grown(x):
        return func.while_loop(lambda y: y < 100, lambda y: y * 1.25, x)

    slope = gd.jit(func.grad(grown))
    assert slope(np.array(200.0)).item() == 1
    slope(np.array(1.0))
    monkeypatch.setattr(binding, "specialised", None)
    for x in (0.01, 0.3, 7.0):
        steps = np.ceil(np.log(100 / x) / np.log(1.25))
        assert slope(np.array(x)).item() == pytest.approx(1.25**steps, rel=1e-14)


def test_small_matrices_pivot_and_report_singular_ones(rng):
    def each(_, pair):
        return 0.0, (gd.linalg.solve(*pair), *gd.linalg.slogdet(pair[0]))

    a, b = rng.normal(size=(20, 4, 4)), rng.normal(size=(20, 4, 2))
    a[0], a[1, 0, 0], a[2, :, 1], a[3, 2, 2] = np.eye(4)[::-1], 1e-30, 0, np.inf
    compiled = gd.jit(lambda a, b: func.scan(each, 0.0, (a, b))[1])
    assert "in registers" in compiled.explain(a, b)
    x, sign, size = (y.numpy() for y in compiled(a, b))
    regular = np.r_[0:2, 4:20]
    np.testing.assert_allclose(x[regular], np.linalg.solve(a[regular], b[regular]), rtol=1e-10)
    np.testing.assert_allclose([sign[regular], size[regular]], np.linalg.slogdet(a[regular]))
    assert np.isnan([*x[2:4].flat, sign[3], size[3]]).all() and (sign[2], size[2]) == (0, -np.inf)


@pytest.mark.parametrize("bad", [100, -101])
def test_an_index_out_of_range_raises_only_where_it_is_used(bad, lowering):
    @gd.jit
    def total(table, keys, skip):
        def step(total, key):
            return total + func.cond(key == skip, lambda: 0.0 * total, lambda: table[key]), None

        return func.scan(step, gd.zeros(()), keys)[0]

    table, keys = np.arange(100.0), np.array([3, -1, bad, 7])
    assert total(table, keys, np.array(bad)).item() == 109
    with pytest.raises(IndexError, match=f"{bad} is out of range for an axis of size 100"):
        total(table, keys, np.array(0))


def test_a_search_that_runs_off_its_table_ends(lowering):
    find = gd.jit(lambda x: func.while_loop(lambda i: x[i] > 0, lambda i: i + 1, gd.asarray(0)))
    assert find(np.r_[np.ones(70), 0.0]).item() == 70
    with pytest.raises(IndexError, match="71"):
        find(np.ones(71))


def test_the_limit_on_steps_raises(lowering):
    halve = gd.jit(lambda x: func.while_loop(lambda y: y > 1, lambda y: y / 2, x, max_steps=5))
    assert halve(np.array(32.0)).item() == 1
    with pytest.raises(RuntimeError, match="max_steps = 5"):
        halve(np.array(33.0))


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_stops_an_endless_loop_and_changes_nothing(lowering):
    count = gd.zeros(())

    @gd.jit
    def spin(x):
        count.copy_(count + 1)
        return func.while_loop(lambda y: y > 0, gd.cos, x)

    assert spin(np.array(-1.0)).item() == -1
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            spin(np.array(1.0))
    finally:
        timer.join()
        signal.signal(signal.SIGINT, usual)
    assert count.item() == 1 and spin(np.array(-2.0)).item() == -2


def test_a_profile_charges_a_loop_to_its_line(rng):
    text = gd.jit(functools.partial(network_steps, func)).profile(
        rng.normal(size=(900, 6)), rng.normal(size=(6, 50))
    )
    assert "flow.scan" in text.splitlines()[2]
