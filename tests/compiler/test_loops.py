"""Loops and branches in native code, against the same code run by Python."""

import contextlib
import functools
import os
import signal
import threading

import numpy as np
import pytest
from unrolled import POINTS, PROGRAMS, Python, assert_close, check, with_gradient

import gradatim as gd
from gradatim import func
from gradatim.backends import binding
from gradatim.backends.native import native_program
from gradatim.compiler.codegen.kernels import registers, stacks
from gradatim.compiler.schedule.tree import Iterate
from gradatim.control import passes
from gradatim.ir import graph_of


@pytest.fixture(params=["in registers", "as kernel calls"])
def lowering(request, monkeypatch):
    if request.param == "as kernel calls":
        monkeypatch.setattr(registers, "_MOST_INSTRUCTIONS", -1)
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


def test_the_loop_that_gives_the_value_also_takes_the_checkpoints(rng, monkeypatch):
    speed, pulse = rng.uniform(0.1, 0.2, (7, 45)), rng.normal(size=25)
    monkeypatch.setattr(passes, "BUDGET_BYTES", 14 * speed.nbytes)
    lines = check(wave, speed, pulse).explain(speed, pulse).splitlines()
    assert lines.count("native: a loop, as kernel calls") == 2


def gated_steps(flow, h, w, gate):
    def step(h, t):
        z = gd.tanh(h @ gate.T + t)
        return z * gd.tanh(h @ w) + (1 - z) * h, gd.sum(h @ w)

    h, sums = flow.scan(step, h, np.linspace(0, 1, 7))
    return gd.sum(h * h) + gd.sum(gd.sin(sums))


@pytest.mark.parametrize("rows, deferred", [((), True), ((3,), True), ((40,), False)])
def test_a_weight_gradient_waits_for_all_steps_if_its_factors_are_small(rows, deferred, rng):
    args = rng.normal(size=(*rows, 20)), *rng.normal(size=(2, 20, 20)) / 5
    (program,) = native_program(graph_of(check(gated_steps, *args).program(*args))).programs
    loops = [part.node for part in program.schedule.body if isinstance(part, Iterate)]
    shapes = [y.shape for loop in loops for y in loop.params["body"].outputs]
    assert ((20, 20) not in shapes) == deferred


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


@contextlib.contextmanager
def interrupted():
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, usual)


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_stops_an_endless_loop_and_changes_nothing(lowering):
    count = gd.zeros(())

    @gd.jit
    def spin(x):
        count.copy_(count + 1)
        return func.while_loop(lambda y: y > 0, gd.cos, x)

    assert spin(np.array(-1.0)).item() == -1
    with interrupted():
        spin(np.array(1.0))
    assert count.item() == 1 and spin(np.array(-2.0)).item() == -2


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
@pytest.mark.parametrize("endless", [0, -1])
def test_ctrl_c_stops_an_endless_example_on_any_thread(endless):
    # Workers take the last chunks first, and those before it keep the caller busy meanwhile.
    count_down = gd.jit(func.vmap(lambda x: func.while_loop(lambda y: y > 0, lambda y: y - 1, x)))
    x = np.full(4000, 20_000.0)
    assert not count_down(x).numpy().any()
    x[endless] = np.inf
    with interrupted():
        count_down(x)


def test_a_profile_charges_a_loop_to_its_line(rng):
    text = gd.jit(functools.partial(network_steps, func)).profile(
        rng.normal(size=(900, 6)), rng.normal(size=(6, 50))
    )
    assert "flow.scan" in text.splitlines()[2]


def wandering(flow, x, rate):
    """Each example takes its own number of steps, in loops that a scan and a branch hold."""

    def leg(y, goal):
        def climb(y):
            return flow.while_loop(
                lambda y: y[0] < goal, lambda y: y + rate * (1 + gd.sin(y) ** 2), y
            )

        y = flow.cond(y[1] > 0, climb, lambda y: gd.sqrt(-y[1]) + y * rate, y)
        return y, y[0] * y[1]

    last, products = flow.scan(leg, x, gd.arange(1.0, 4.0))
    return gd.sum(gd.sin(last)) + gd.sum(products)


def test_examples_in_lanes_have_their_own_trip_counts(rng):
    xs, rate = rng.uniform(-1, 1, (19, 2)), np.array(0.21)
    compiled = gd.jit(
        functools.partial(
            with_gradient,
            lambda *a: gd.sum(func.vmap(functools.partial(wandering, func), (0, None))(*a)),
        )
    )
    want = with_gradient(lambda xs, rate: sum(wandering(Python, x, rate) for x in xs), xs, rate)
    assert_close(compiled(xs, rate), [y.detach().numpy() for y in want])
    assert compiled.explain(xs, rate).count("in each lane") == 2


@pytest.mark.parametrize("mapping", [lambda f: f, func.vmap], ids=["alone", "in lanes"])
def test_more_states_than_the_tape_holds(mapping):
    def compounded(rate):
        return func.while_loop(lambda y: y < 2, lambda y: y * (1 + rate), 1.0)

    slope = gd.jit(mapping(func.grad(compounded)))
    for steps in (100, stacks.TAPE_BYTES // (7 if mapping is not func.vmap else 31), 1000):
        rate = np.float64(2 ** (1 / (steps - 0.5)) - 1)
        expected = steps * (1 + rate) ** (steps - 1)
        found = slope(np.full(2, rate) if mapping is func.vmap else rate)
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-8)


def test_a_reversed_while_loop_inside_a_scan_is_native():
    compiled = check(wandering, np.array([0.3, 0.4]), np.array(0.21), expect="in registers")
    assert "Python" not in compiled.explain(np.array([0.3, 0.4]), np.array(0.21))


def test_lanes_look_up_shared_tables_and_their_own(rng):
    def walk(flow, own, shared, place):
        def step(state):
            place, total = state
            return place + 7, total * gd.cos(own[place]) + shared[place - 3]

        return flow.while_loop(lambda state: state[0] < 50, step, (place, 1.0))[1]

    own, shared, places = rng.normal(size=(11, 50)), rng.normal(size=50), rng.integers(0, 60, 11)
    mapped = func.vmap(functools.partial(walk, func), (0, None, 0))

    def plain(own, shared):
        return gd.stack(
            [gd.asarray(walk(Python, x, shared, i)) for x, i in zip(own, places, strict=True)]
        )

    assert_close(gd.jit(mapped)(own, shared, places), plain(own, shared).numpy())
    assert "in each lane" in gd.jit(mapped).explain(own, shared, places)
    got = gd.jit(func.grad(lambda *a: gd.sum(mapped(*a, places) ** 2), (0, 1)))(own, shared)
    assert_close(got, func.grad(lambda *a: gd.sum(plain(*a) ** 2), (0, 1))(own, shared))
    with pytest.raises(IndexError, match="-51"):
        gd.jit(mapped)(own, shared, np.r_[places[:-1], -48])


def test_mapped_loops_at_any_number_of_examples_and_threads(rng):
    halvings = func.vmap(
        func.vmap(
            lambda x: func.while_loop(
                lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0), 30
            )[1]
        )
    )
    compiled, usual = gd.jit(halvings), gd.get_num_threads()
    try:
        for rows, threads in [(1, 1), (900, 3), (1333, 2), (77, 2), (0, 2)]:
            gd.set_num_threads(threads)
            x = rng.uniform(1, 1000, (rows, 3)).astype("float32")
            assert compiled(x).tolist() == np.ceil(np.log2(x)).tolist()
    finally:
        gd.set_num_threads(usual)
    with pytest.raises(RuntimeError, match="max_steps = 30"):
        compiled(np.array([[2, 1e12, 3]], "float32"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(16,), (67,), (3, 21), (4, 5, 40)])
def test_stencils_read_their_edges_in_place(shape, dtype, rng):
    def stencil(xp, u, taken):
        edged = xp.pad(u, [(2, 3)] * u.ndim)
        corner = edged[tuple(slice(4, 4 + n) for n in shape)]
        others = xp.roll(u, 3, -1) * xp.roll(u, -1, 0) + xp.roll(u.T, 1, 0).T
        return xp.where(xp.roll(taken, 2, -1), corner, others - edged[tuple(map(slice, shape))])

    u, taken = rng.integers(-9, 9, shape).astype(dtype), rng.random(shape) < 0.5
    found = gd.jit(functools.partial(stencil, gd))(u, taken)
    assert found.tolist() == stencil(np, u, taken).tolist()


def test_carries_that_are_only_passed_on(lowering):
    def shifting(flow, x):
        def step(state, t):
            a, b, c, d, e, _ = state
            new = gd.sin(a * b) + c * t
            return (b, c, new, e, d, t), (a, new, c, t, x)

        last, ys = flow.scan(step, (x, 2 * x, x * x, -x, x + 1, x[0]), gd.cos(x[[0, 1, 2, 0, 1]]))
        return sum(gd.sum(gd.sin((n + 1) * y)) for n, y in enumerate((*last, *ys)))

    check(shifting, POINTS[0])


@pytest.mark.parametrize("knots", [5, 300])
def test_a_forcing_that_is_interpolated_from_data_stays_in_lanes(knots, rng):
    times, forcing = np.sort(rng.uniform(0, 3, knots)), rng.normal(size=knots)

    def driven(flow, y):
        return flow.fori_loop(0, 6, lambda _, y: y + 0.4 + gd.interp(y, times, forcing) / 9, y)

    y, slopes = (
        rng.uniform(-1, 2, 11),
        gd.jit(func.vmap(func.grad(functools.partial(driven, func)))),
    )
    assert_close(slopes(y), gd.stack([func.grad(functools.partial(driven, Python))(x) for x in y]))
    assert "in each lane" in slopes.explain(y)


def recurrence(flow, z):
    def step(i, u):
        u[i] = gd.sin(u[i - 1]) * z[i] + u[-i] / 3
        return u

    return gd.sum(gd.sin(flow.fori_loop(1, 9, step, gd.cos(z))))


def columns_and_entries(flow, z):
    def step(i, u):
        u[..., 2 * i] += gd.sin(u[..., i] * z.reshape(-1)[i])
        return u

    def entry(i, u):
        u[i % 2, 3 * i] = u[1, i] * u[0, 3 * i - 3]
        return u

    def one_row(i, u):
        u[1, 2 * i] += gd.sin(u[0, i] * u[1, 2 * i - 2])
        return u

    u = flow.fori_loop(0, 6, step, z.T * 1)
    return gd.sum(gd.sin(flow.fori_loop(1, 6, one_row, flow.fori_loop(1, 6, entry, u))))


def repeated_places(flow, z):
    def step(state):
        i, u = state
        places = gd.stack([i, 4 - i, -1 - i, i])
        u[places] = gd.cos(u[places + 1]) * z[places]
        return i + 1, gd.index_add(u, 0, places[:2], u[places[2:]] ** 2)

    return gd.sum(gd.sin(flow.while_loop(lambda s: s[0] < 5, step, (gd.asarray(0), z * z))[1]))


def seen_before_the_write(flow, z):
    def step(state, i):
        u, _ = state
        new = u.copy()
        new[i] = gd.sin(u[i + 1])
        return (new, u), (u, new[i - 1] * gd.sum(new))

    last, (stacked, totals) = flow.scan(step, (z, z), gd.arange(4))
    return sum(gd.sum(gd.sin(n * x)) for n, x in enumerate((*last, stacked, totals / 9), 1))


@pytest.mark.parametrize(
    "program", [recurrence, columns_and_entries, repeated_places, seen_before_the_write]
)
def test_writes_to_a_few_lines_of_a_carry(program, lowering, rng):
    z = rng.uniform(-1, 1, (150, 2))
    check(program, z)


def test_a_loop_that_fills_an_array_works_on_one_line_at_each_step(rng):
    def filled(z):
        def step(i, u):
            u[i] = u[i - 1] * z[i]
            return u

        return func.fori_loop(1, len(z), step, gd.ones_like(z))[-1]

    slopes = gd.jit(func.grad(filled))
    for size in (100_000, 100_001, 100_003):
        z = np.exp(rng.normal(size=size) / 1000)
        assert_close(slopes(z), np.r_[0, np.prod(z[1:]) / z[1:]], rtol=1e-9)
    assert "kernel calls" not in slopes.explain(z)


def legs(flow, x, rate):
    def leg(y, goal):
        def step(state):
            time, y = state
            return time + rate, y + rate * gd.sin(gd.roll(y, 1) * x)

        y = flow.while_loop(lambda state: state[0] < goal, step, (0.0, y))[1]
        return y, y[0]

    last, firsts = flow.scan(leg, x, gd.to_tensor([0.25, -1, 0.45]))
    return gd.sum(last**2) + gd.sum(firsts)


def test_a_reversed_while_loop_on_long_arrays_inside_a_scan_is_native(rng):
    x, rate = rng.normal(size=60), np.array(0.1)
    assert "Python" not in check(legs, x, rate).explain(x, rate)

    def second(flow):
        return func.grad(lambda x: gd.sum(func.grad(functools.partial(legs, flow))(x, rate) ** 2))

    assert_close(gd.jit(second(func))(x), second(Python)(x))


def test_an_inner_while_loop_that_fills_its_stacks():
    def compounded(rates):
        def leg(y, goal):
            return func.while_loop(lambda y: y[0] < goal, lambda y: y * (1 + rates), y), None

        return gd.sum(func.scan(leg, gd.ones_like(rates), gd.to_tensor([2.0, 4.0]))[0])

    slopes = gd.jit(func.grad(compounded))
    for steps in (10, 1500):
        rates = np.full(4000, 4 ** (1 / (steps - 0.5)) - 1)
        assert_close(slopes(rates), steps * (1 + rates) ** (steps - 1))
