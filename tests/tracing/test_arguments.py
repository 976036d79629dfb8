"""What goes into a compiled function, what comes out, and what makes it trace again."""

import dataclasses
import re
import threading
from collections import namedtuple

import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd
from gradatim.compiler.run import machine


def counted(function, **options):
    traces = []

    def noting(*args, **kwargs):
        traces.append(1)
        return function(*args, **kwargs)

    return gd.jit(noting, **options), traces


def test_decorator_forms_keep_the_name():
    @gd.jit
    def plain(x):
        """Double."""
        return 2 * x

    @gd.jit(backend="numpy", static_argnums=1)
    def with_options(x, n):
        return x * 3 if n > 0.5 else x

    assert (plain.__name__, plain.__doc__) == ("plain", "Double.")
    assert (plain(2.0).item(), with_options(2.0, 1.0).item()) == (4, 6)
    assert with_options(2.0, 0.0).item() == 2


def test_arguments_and_results_nest(compiled):
    Pair = namedtuple("Pair", "a b")

    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: np.ndarray
        power: int

        def __post_init__(self):
            object.__setattr__(self, "half", self.x / 2)

    @compiled
    def function(items, *, batch):
        first, (pair, table) = items
        total = first + pair.a * pair.b + table["k"]
        return {"sum": [total, None], "batch": Batch(batch.half**batch.power, 7), "tag": "done"}

    for k in (1.0, 2.0):
        items = [np.ones(2), (Pair(gd.to_tensor(3.0), k), {"k": np.float64(k)})]
        result = function(items, batch=Batch(np.array([2.0, 4.0]) * k, 2))
        assert_array_equal(result["sum"][0].numpy(), [1 + 4 * k] * 2)
        assert_array_equal(result["batch"].x.numpy(), [k * k, 4 * k * k])
        assert (result["sum"][1], result["batch"].power, result["tag"]) == (None, 7, "done")


def test_order_of_a_dictionary_counts_in_every_thread_and_only_here():
    first = gd.jit(lambda table: next(iter(table.values())) * 1, backend="numpy")
    results = [first({"a": 1.0, "b": 2.0}).item()]
    thread = threading.Thread(target=lambda: results.append(first({"b": 2.0, "a": 1.0}).item()))
    thread.start()
    thread.join()
    assert results == [1, 2]
    assert optree.tree_leaves({"b": 2, "a": 1}) == [1, 2]


def test_floats_are_inputs_and_other_scalars_constants():
    function, traces = counted(lambda x, c: x * (len(c) if isinstance(c, str) else c))
    x = np.array([1.0, 2.0])
    assert [function(x, c).numpy()[1] for c in (2.0, 3.0, -0.5)] == [4, 6, -1]
    assert len(traces) == 1
    assert [function(x, c).numpy()[1] for c in (1, 2, 1, True, "abc")] == [2, 4, 2, 2, 6]
    assert len(traces) == 5


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * s,
        lambda x, s: s - x,
        lambda x, s: x * (1 - s * s / 2) ** 2,
        lambda x, s: x**s,
        lambda x, s: -s * x + abs(s),
        lambda x, s: gd.where(x > s, s, x),
        lambda x, s: x + gd.sin(s),
        lambda x, s: gd.full_like(x, s),
        lambda x, s: gd.asarray([s, 2 * s]) * x,
    ],
)
def test_a_float_promotes_as_a_float_does(function, dtype):
    x = gd.to_tensor([1, 2], dtype)
    expected, result = function(x, 1.1), gd.jit(function, backend="numpy")(x, 1.1)
    assert result.dtype == expected.dtype
    assert_allclose(result.numpy(), expected.numpy(), rtol=1e-6)


def test_a_numpy_scalar_keeps_its_dtype():
    product = gd.jit(lambda x, s: x * s, backend="numpy")
    assert product(np.ones(2, "float32"), np.float64(2)).dtype == gd.float64
    assert product(np.ones(2, "float32"), 2.0).dtype == gd.float32


def test_static_arguments_by_position_or_keyword():
    def shifted(x, shift):
        return x + (shift[0] if shift[0] > 0 else 0.0)

    function = gd.jit(shifted, static_argnums=(1,))
    assert function(1.0, (2.0,)).item() == 3
    assert function(1.0, shift=(-2.0,)).item() == 1
    with pytest.raises(TypeError, match="hashable"):
        function(1.0, np.ones(1))


def test_eight_traces_warn_and_name_what_changes():
    function = gd.jit(lambda x, n: x * len(range(n)), backend="numpy")
    for n in range(7):
        function(np.ones(2), n)
    with pytest.warns(UserWarning, match="value of argument 1") as caught:
        assert function(np.ones(2), 7).numpy()[0] == 7
    assert caught[0].filename == __file__


def test_one_tensor_given_twice_is_one_variable(compiled):
    function = compiled(lambda a, b: gd.grad(a * b, a)[0])
    a, b = (gd.to_tensor(3.0, stop_gradient=False) for _ in range(2))
    assert [function(a, b).item(), function(a, a).item()] == [3, 6]


def test_results_share_no_memory_with_arguments(compiled):
    x = np.arange(4.0)
    results = compiled(lambda x: (x, x[1:], x.reshape(2, 2)))(x)
    x[:] = -1
    assert [r.numpy().sum() for r in results] == [6, 6, 6]


def test_methods_compile_for_each_object():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @gd.jit
        def apply(self, x):
            return self.factor * x

    a, b = Scaler(2.0), Scaler(3.0)
    assert [a.apply(1.0).item(), b.apply(1.0).item()] == [2, 3]
    a.factor = 5.0
    assert a.apply(1.0).item() == 5
    assert "mul_p" in [op.type for op in a.apply.program(1.0).ops]


def test_a_compiled_function_inside_another_still_gets_tensors():
    inner = gd.jit(lambda c: c.detach() * 2)
    table = np.array([1.0, 2.0])
    assert_array_equal(gd.jit(lambda x: x + inner(table))(1.0).numpy(), [3, 5])


def test_a_new_row_count_needs_no_new_machine_code(monkeypatch, rng):
    net = gd.nn.MLP([2, 8, 1])

    def step(points):
        x = gd.to_tensor(points, stop_gradient=False)
        loss = gd.mean(gd.grad(net(x), x, create_graph=True)[0][:, 0] ** 2)
        return gd.grad(loss, net.layers[0].weight)[0]

    function = gd.jit(step)
    for rows in (1000, 1001):
        function(rng.normal(size=(rows, 2)))
    monkeypatch.setattr(machine, "modules_for", lambda *_: pytest.fail("It generated code."))
    for rows in (1024, 333, 5001):
        points = rng.normal(size=(rows, 2))
        expected = gd.jit(step, backend="numpy")(points)
        assert_allclose(function(points).numpy(), expected.numpy(), atol=1e-13)


def test_threads_share_a_function():
    function, results = gd.jit(lambda x: gd.sum(x * x)), {}

    def work(k):
        results[k] = {function(np.full(50, float(k))).item() for _ in range(50)}

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: {50 * k * k} for k in range(4)}


def _unaligned(x):
    view = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        _unaligned,
        lambda x: x[::-1],
        lambda x: x[::3],
        lambda x: x[:0],
        lambda x: x[:1],
        lambda x: x.astype(">f8"),
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
)
def test_any_layout_and_row_count_works(layout, rng):
    def function(x):
        x = gd.to_tensor(x, stop_gradient=False)
        slope = gd.grad(gd.sin(x[:, 0] * x[:, 1]), x, create_graph=True)[0][:, 0]
        return slope, slope.sum()

    x = layout(rng.normal(size=(67, 2)))
    expected = x[:, 1] * np.cos(x[:, 0] * x[:, 1])
    slope, total = gd.jit(function)(x)
    assert_allclose(slope.numpy(), expected, atol=1e-14)
    assert_allclose(total.item(), expected.sum(), atol=1e-12)


@pytest.mark.parametrize("use", [bool, float, lambda x: x.item(), np.asarray, lambda x: x.numpy()])
def test_needing_a_traced_value_names_the_line_and_the_remedies(use):
    def function(x):
        return use(x > 0)

    line = rf"{re.escape(__file__)}:\d+"
    with pytest.raises(TypeError, match=line + r".*gd\.where.*static_argnums"):
        gd.jit(function)(np.array(1.0))


def test_bad_input_is_named_and_leaves_the_function_usable():
    add = gd.jit(lambda a, b: a + b)
    with pytest.raises(ValueError, match=r"add.*\(2,\) and \(3,\)"):
        add(np.ones(2), np.ones(3))
    with pytest.raises(TypeError, match="not supported"):
        add(np.array(["a"]), 1.0)
    with pytest.raises(TypeError, match="int64"):
        gd.jit(lambda x: gd.grad(x * 2.0, x))(np.arange(3))
    with pytest.raises(ValueError, match="no backend 'gpu'"):
        gd.jit(abs, backend="gpu")
    with pytest.raises(TypeError, match="expected a function"):
        gd.jit(3)
    assert add(1.0, 2.0).item() == 3


def test_a_tensor_that_outlives_its_trace_raises():
    def function(x):
        raise KeyError(x * 2)

    with pytest.raises(KeyError) as caught:
        gd.jit(function)(np.ones(2))
    leaked = caught.value.args
    uses = [lambda t: t + 1, lambda t: t.numpy(), gd.jit(gd.sin), lambda t: gd.jit(lambda: t * 2)()]
    for use in uses:
        with pytest.raises(RuntimeError, match="outside that trace"):
            use(leaked[0])


def test_pairing_every_row_with_every_other_warns():
    with pytest.warns(UserWarning, match=r"\(5,\) and \(5, 1\)") as caught:
        assert gd.jit(lambda a, b: a - b)(np.ones(5), np.ones((5, 1))).shape == (5, 5)
    assert caught[0].filename == __file__
    gd.jit(lambda a, b: a[None, :] - b)(np.ones(5), np.ones((5, 1)))


def test_anomalies_are_found_inside_a_compiled_function():
    root = gd.jit(lambda x: gd.sqrt(x) + 1)
    assert np.isnan(root(np.array(-1.0)).item())
    with gd.detect_anomaly(), pytest.raises(FloatingPointError, match="sqrt"):
        root(np.array(-1.0))


def test_program_and_explain_do_not_run_the_function():
    total = gd.to_tensor(0.0)
    add = gd.jit(lambda x: total.copy_(total + gd.tanh(x).sum()), strict=True)
    x = np.ones((100, 2))
    assert {"tanh_p", "sum_p"} <= {op.type for op in add.program(x).ops}
    assert "NumPy" not in add.explain(x)
    assert "NumPy" in gd.jit(gd.sin, backend="numpy").explain(x)
    assert total.item() == 0


def test_a_complex_number_is_an_input():
    traces = []

    @gd.jit(backend="numpy")
    def function(x, factor):
        traces.append(1)
        return x * factor

    results = [function(np.ones(1, "float32"), k * 1j) for k in (1, 2)]
    assert [(y.item(), y.dtype) for y in results] == [(1j, gd.complex64), (2j, gd.complex64)]
    assert len(traces) == 1


@pytest.mark.parametrize("static", [(), 1])
def test_a_slice_is_a_constant_argument(static):
    part = gd.jit(lambda x, rows: x[rows], backend="numpy", static_argnums=static)
    x = np.arange(5.0)
    for rows in (slice(2), slice(1, None, 2), slice(2)):
        assert_array_equal(part(x, rows), x[rows])
