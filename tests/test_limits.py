"""Past a limit, the library refuses. The limits on operations are lowered here, to be quick."""

import json
from pathlib import Path

import numpy as np
import pytest

import gradatim as gd
from gradatim.ir import limits

HUGE = 10**10
X = np.array([0.3, 0.5, 0.9])


def static(function, x):
    program = gd.static.Program()
    with gd.static.program_guard(program):
        result = function(gd.static.data("x", [None], "float64"))
    return gd.static.Executor().run(program, {"x": x}, [result])[0]


MODES = {
    "eager": lambda function, x: function(gd.to_tensor(x)),
    "native": lambda function, x: gd.jit(function)(x),
    "numpy": lambda function, x: gd.jit(function, backend="numpy")(x),
    "static": static,
}
LONG = np.ones(10**5)
TOO_LARGE = {
    "zeros": lambda x: gd.zeros((HUGE, HUGE)) + x[0],
    "empty": lambda x: gd.zeros((0, HUGE**2)) + x[0],
    "sum": lambda x: gd.sum(gd.broadcast_to(x[0], (10**7, 10**7))),
    "product": lambda x: gd.broadcast_to(x[0], (10**7, 10**7)) @ gd.ones(10**7),
    "einsum": lambda x: gd.einsum("i,j,k->ijk", LONG, LONG, LONG * x[0]),
    "vmap": lambda x: gd.func.vmap(lambda a: gd.sum(a * gd.ones(HUGE)))(LONG * x[0]),
    "arange": lambda x: gd.arange(HUGE**2),
    "eye": lambda x: gd.eye(HUGE),
    "linspace": lambda x: gd.linspace(0, 1, HUGE**2),
    "normal": lambda x: gd.random.normal(0, 1, (HUGE, HUGE)),
    "tile": lambda x: gd.tile(x, HUGE**2),
    "fft": lambda x: gd.fft.fft(LONG * x[0], n=HUGE**2),
}


@pytest.fixture
def few_operations(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 3000)
    monkeypatch.setattr(limits, "MOST_GROWTH", 10)
    monkeypatch.setattr(limits, "LARGEST_NESTED", 500)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", TOO_LARGE)
def test_an_array_past_the_limit_is_a_memory_error(case, mode):
    with pytest.raises(MemoryError, match="past the limit of 1,099,511,627,776 entries"):
        MODES[mode](TOO_LARGE[case], X)


def test_a_feed_can_take_an_array_past_the_limit():
    with pytest.raises(MemoryError, match="past the limit"):
        static(lambda x: gd.sum(x[:, None, None] * x[:, None] * x), LONG)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gd.func.derivative(gd.sin, order=10**6),
        lambda: gd.func.taylor(gd.sin, 1.0, 171),
        lambda: gd.testing.check_grad(gd.sin, [X], order=10**6),
    ],
)
def test_an_order_past_the_limit_is_refused(call):
    with pytest.raises(ValueError, match="past the limit of 170"):
        call()


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: gd.jit(f, "numpy")])
def test_nested_gradients_count_towards_the_order_and_successive_ones_do_not(wrap, monkeypatch):
    monkeypatch.setattr("gradatim.ir.limits.HIGHEST_ORDER", 3)

    def repeated(x, count, nested):
        y = x = gd.to_tensor(x, stop_gradient=False)
        for _ in range(count):
            (y,) = gd.grad(gd.exp(y), x if nested else y, create_graph=True)
        return y.detach()

    assert wrap(repeated)(0.0, 4, False).item() == pytest.approx(np.exp(np.exp(np.e)))
    assert np.isfinite(wrap(repeated)(-2.0, 3, True).item())
    with pytest.raises(ValueError, match="grad: order 4 is past the limit"):
        wrap(repeated)(-2.0, 4, True)


def endless(x):
    while True:
        x = gd.sin(x)


@pytest.mark.parametrize(
    "run",
    [
        gd.jit(endless),
        gd.operator(endless),
        gd.func.vmap(endless),
        lambda x: static(endless, x),
    ],
)
def test_an_endless_loop_is_refused(run, few_operations):
    with pytest.raises(
        RuntimeError, match=r"more than 3,000 operations in \w.* Loops are unrolled"
    ):
        run(X)
    assert gd.sin(gd.to_tensor(0.0)).item() == 0


def nested(function):
    def fortieth(x):
        x = x.detach()
        x.stop_gradient = False
        y = function(x)
        for _ in range(40):
            (y,) = gd.grad(y, x, create_graph=True)
        return y

    return fortieth


@pytest.mark.parametrize(
    ("function", "mode"),
    [(gd.tanh, "eager"), (lambda x: gd.exp(x * x), "eager"), (lambda x: gd.exp(x.sum()), "native")],
)
def test_nested_gradients_that_explode_are_refused(function, mode, few_operations):
    with pytest.raises(RuntimeError, match=r"derivatives take more than .* operations"):
        MODES[mode](nested(function), X)


def test_nested_gradients_that_stay_small_are_not(few_operations):
    np.testing.assert_allclose(nested(gd.sin)(gd.to_tensor(X)).numpy(), np.sin(X))


def test_a_taylor_series_has_the_same_budget(few_operations):
    with pytest.raises(RuntimeError, match="derivatives take more than"):
        gd.func.derivative(lambda x: gd.exp(gd.tanh(x)), 100)(0.5)


def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch):
    program, path = gd.static.Program(), tmp_path / "program"
    with gd.static.program_guard(program):
        x = gd.static.data("x", [7919], "float64")
        for _ in range(20):
            x = gd.sin(x)
    gd.static.save(program, path, [x])
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MOST_OPERATIONS", 10)
        with pytest.raises(ValueError, match=r"too large: .* more than 10 operations"):
            gd.static.load(path)
    _, text, arrays = gd.static.container.read(path)
    description = json.loads(text.replace(b"7919", str(HUGE**2).encode()))
    gd.static.container.write(path, description, arrays)
    with pytest.raises(ValueError, match=r"too large: An array of shape"):
        gd.static.load(path)


def test_einsum_takes_many_factors_but_not_any_number():
    assert gd.einsum(",".join("i" * 64), *[X + 0.1] * 64).item() == pytest.approx(1)
    with pytest.raises(ValueError, match="129 operands are past the limit of 128"):
        gd.einsum(",".join("i" * 129), *[X] * 129)


def test_differences_end_when_no_entries_are_left():
    assert gd.diff(LONG, n=HUGE).shape == (0,)


def test_the_manual_states_the_limits():
    manual = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    for name, value in vars(limits).items():
        if name.startswith(("MOST", "LARGEST", "HIGHEST")):
            assert f" {value:,} " in manual, name
