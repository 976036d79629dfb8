import inspect
import re

import numpy as np
import pytest

import gradatim as gd


def parts_of(text):
    """Return the share, line and description of each part, in order."""
    found = re.findall(rf"ms +([\d.]+)%  {re.escape(__file__)}:(\d+)  (.*)", text)
    return [(float(share), int(line), what) for share, line, what in found]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def wide_and_narrow(x, wide, narrow):
    x = gd.variable(x)
    hidden = gd.tanh(x @ narrow)
    mixed = hidden @ wide
    u = gd.sin(mixed)[:, 0]
    (du,) = gd.grad(u, x, create_graph=True)
    return gd.mean(gd.grad(du[:, 0], x, create_graph=True)[0] ** 2), gd.sum(mixed)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_the_line_of_a_wide_layer_comes_first_with_its_derivatives(backend, rng):
    args = [rng.normal(size=shape) for shape in [(300, 2), (700, 700), (2, 700)]]
    text = gd.jit(wide_and_narrow, backend=backend).profile(*args)
    parts = parts_of(text)
    assert parts[0][1] == line_of(wide_and_narrow, "mixed = ") and "contract" in parts[0][2]
    assert "mixed = hidden @ wide" in text and "no line" not in text
    assert [part[0] for part in parts] == sorted((part[0] for part in parts), reverse=True)
    assert sum(map(float, re.findall(r"([\d.]+)%", text))) == pytest.approx(100, abs=1)


def test_work_on_numpy_under_a_transform_has_its_line(rng):
    def energy(x):
        squares = x @ x.mT
        return gd.sum(gd.linalg.eigvalsh(squares))

    _, line, what = parts_of(gd.jit(gd.func.grad(energy)).profile(rng.normal(size=(500, 9, 9))))[0]
    assert line == line_of(energy, "eigvalsh") and "on NumPy" in what


def test_all_state_is_left_as_it_was(rng):
    net, log, x = gd.nn.MLP([2, 8, 1]), [], rng.normal(size=(50, 2))
    optimizer = gd.optim.Adam(net.parameters())

    @gd.jit
    def step(x):
        loss = gd.mean(net(x + gd.random.normal(0.0, 1.0, x.shape)) ** 2)
        optimizer.minimize(loss)
        log.append(loss)
        x += 1

    def state():
        weights = [w.tolist() for w in net.parameters()]
        return weights, repr(optimizer.state_dict()), gd.random.get_state(), len(log), x.tolist()

    for _ in range(2):
        before = state()
        assert parts_of(step.profile(x))
        assert state() == before
        step(x)
        assert state() != before


def test_another_engine_gives_the_whole_time_only():
    pytest.importorskip("jax")
    assert "one part" in gd.jit(gd.sin, backend="jax").profile(np.ones(3, "f4"))
