"""Native code against the same function run by NumPy itself."""

import numpy as np
import pytest
from beside_numpy import check

import gradatim as gd
from gradatim import primitives as p
from gradatim.compiler.codegen.kernels.matmul import Product
from gradatim.compiler.emit.emitter import emit
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.rewrite.passes import rewritten
from gradatim.compiler.rewrite.sums import join_pads
from gradatim.compiler.run import machine
from gradatim.compiler.schedule.scheduler import schedule
from gradatim.compiler.target import Target, host
from gradatim.ir import graph_of, toposort

FUNCTIONS = {
    "dense": lambda xp, x, w: xp.tanh(x @ w + w[0]) @ w.T,
    "weight gradient": lambda xp, x, w: x.T @ xp.sin(x @ w) + xp.cos(x).T @ (x @ w),
    "two passes": lambda xp, x, w: (x @ w) / (1 + xp.sum((x @ w) ** 2)),
    "centred": lambda xp, x, w: xp.tanh(x - xp.sum(x, axis=0)) @ w,
    "row norms": lambda xp, x, w: (x @ w) / xp.sqrt(1 + xp.sum(x * x, axis=1, keepdims=True)),
    "pairs": lambda xp, x, w: xp.tanh(x @ x.T) @ x,
    "differences": lambda xp, x, w: xp.sum(xp.exp(-((x[:, None] - x[None]) ** 2)), axis=(1, 2)),
    "ranges": lambda xp, x, w: xp.sum((x @ w)[::2] ** 2) - xp.sum((x @ w)[1:][::-1] * x[1:, :1]),
    "joined": lambda xp, x, w: xp.concat([xp.sin(x @ w), x[:, ::-1], x @ w], axis=1),
    "stacked rows": lambda xp, x, w: xp.concat([xp.sin(x), x, w.T]) @ w,
    "rows last": lambda xp, x, w: xp.tanh(w.T @ x.T) * x.T[:1],
    "three axes": lambda xp, x, w: xp.tanh(xp.stack([x, 2 * x, x * x], axis=1) @ w) @ w.T,
    "per-row matrices": lambda xp, x, w: (x[:, :, None] * w) @ (x[:, None, :] * w.T),
    "regrouped": lambda xp, x, w: xp.sum(xp.reshape(xp.sin(x @ w).T, (-1,)) ** 3),
    "merged features": lambda xp, x, w: xp.sum(
        xp.reshape((x[:, :, None] * w)[:, ::-1], (x.shape[0], w.size))[:, 1:], axis=1
    ),
    "vector": lambda xp, x, w: xp.cos(x @ w[:, 0]) @ x,
    "selected": lambda xp, x, w: xp.sum(xp.where(x @ w > 0, x @ w, 0.5) ** 1.5, axis=0),
    "counted": lambda xp, x, w: xp.sum((x @ w > 0) & (x[:, :1] < 0.5), axis=0),
    "infinite at zero": lambda xp, x, w: xp.sum(xp.log(x * x) @ w) + (1 / (x * x)).T @ (x * x),
    "no rows": lambda xp, x, w: (w @ w.T + 1)[::-1] * xp.sum(w),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("rows", "inputs", "width", "dtype"),
    [(0, 3, 5, "f8"), (1, 3, 5, "f8"), (7, 7, 7, "f8"), (131, 5, 13, "f4"), (300, 2, 1, "f8")],
)
def test_matches_numpy(name, rows, inputs, width, dtype, rng):
    x, w = rng.uniform(-1, 1, (rows, inputs)), rng.uniform(-1, 1, (inputs, width))
    check(FUNCTIONS[name], x.astype(dtype), w.astype(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["dense", "weight gradient"])
@pytest.mark.parametrize(("inputs", "width"), [(190, 203), (49, 65), (64, 48), (1500, 17)])
def test_wide_layers_match_numpy(name, dtype, inputs, width, rng):
    x, w = rng.uniform(-1, 1, (1601, inputs)), rng.uniform(-0.1, 0.1, (inputs, width))
    check(FUNCTIONS[name], x.astype(dtype), w.astype(dtype))


STREAMS = {
    "lines": lambda xp, a, v: xp.sum(a * a, axis=-1) + xp.max(a, axis=-1),
    "columns": lambda xp, a, v: xp.sum(xp.exp(a) * v, axis=0) - xp.min(a, axis=0),
    "everything": lambda xp, a, v: xp.sum(xp.sin(a)) * xp.sum(a[::2, ::-3]),
    "by a vector": lambda xp, a, v: (a @ v) @ a,
    "softmax": lambda xp, a, v: xp.exp(a) / xp.sum(xp.exp(a), axis=1, keepdims=True),
    "transposed": lambda xp, a, v: xp.sum(a.T * a.T, axis=1),
    "counts": lambda xp, a, v: xp.sum(a > v, axis=1) + xp.any(a > 0.999, axis=1),
    "three axes": lambda xp, a, v: xp.sum(xp.reshape(a, (10, 7, -1)), axis=(0, 2)),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sums_over_long_lines_match_numpy(name, dtype, rng):
    check(STREAMS[name], *(rng.uniform(-1, 1, shape).astype(dtype) for shape in [(70, 1003), 1003]))


def test_many_passes_over_the_same_rows_match_numpy(rng):
    def normalised(xp, x, w):
        for _ in range(6):
            x = xp.tanh((x - xp.mean(x, axis=0)) @ w)
        return x

    check(normalised, rng.normal(size=(500, 6)), rng.normal(size=(6, 6)) / 2)


def test_a_long_chain_is_split_into_kernels_and_matches_numpy(rng):
    def chain(xp, x, w):
        for _ in range(700):
            x = x - 0.001 * x * x * x
        return xp.sum(x @ w, axis=0)

    check(chain, rng.normal(size=(50, 3)), rng.normal(size=(3, 2)))


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda x: x[::-2, ::-1],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: x.astype(">f8"),
        unaligned,
        read_only,
    ],
)
def test_any_layout_of_an_argument_works(layout, rng):
    check(FUNCTIONS["dense"], layout(rng.normal(size=(70, 5))), rng.normal(size=(5, 4)))


def test_arrays_of_another_type_never_reach_native_code():
    program = NativeProgram(graph_of(gd.jit(gd.sin).program(np.ones(8)))).bind({})
    with pytest.raises(TypeError, match="compiled program"):
        program(np.ones(7))


def training_step(weights, x):
    weights = [gd.to_tensor(w, stop_gradient=False) for w in weights]
    x = gd.to_tensor(x, stop_gradient=False)
    u = gd.tanh(gd.tanh(gd.sin(x @ weights[0]) @ weights[1]) @ weights[2] / 3) @ weights[3] / 3
    (du,) = gd.grad(u, x, create_graph=True)
    loss = gd.mean((gd.grad(du[:, 0], x, create_graph=True)[0][:, 0] + du[:, 1]) ** 2)
    return gd.concat([loss, *gd.grad(loss, weights)], axis=None).detach()


@pytest.fixture
def weights(rng):
    return [rng.normal(size=shape) / 3 for shape in [(2, 19), (19, 53), (53, 50), (50, 1)]]


def test_a_new_row_count_generates_no_machine_code(weights, rng):
    step, reference = gd.jit(training_step), gd.jit(training_step, backend="numpy")
    step(weights, rng.normal(size=(30, 2)))
    generated = machine.Module.generated
    for rows in (3, 19, 37, 64, 20_001):
        x = rng.normal(size=(rows, 2))
        np.testing.assert_allclose(step(weights, x), reference(weights, x), atol=1e-13)
    assert machine.Module.generated == generated


def test_a_later_call_leaves_earlier_results_alone(weights, rng):
    step = gd.jit(training_step)
    first = step(weights, rng.normal(size=(100, 2)))
    kept = first.numpy()
    step(weights, rng.normal(size=(100, 2)))
    assert np.array_equal(first.numpy(), kept)


@pytest.mark.skipif(not host().has("avx2"), reason="the processor can't run these targets")
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
def test_narrower_processors_give_the_same_gradients(features, weights, rng):
    x = rng.normal(size=(333, 2))
    graph = graph_of(gd.jit(training_step).program(weights, x))
    (got,) = NativeProgram(graph, Target(host().triple, "x86-64", features)).bind({})(*weights, x)
    np.testing.assert_allclose(got, training_step(weights, x), atol=1e-13)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(64, 32), (16, 32)])
@pytest.mark.parametrize("l2_bytes", [1 << 12, 1 << 22])
def test_the_tile_shapes_of_other_processors_are_right(
    vector_bytes, registers, l2_bytes, weights, rng
):
    # LLVM splits vectors that this processor lacks, so the shapes of AVX-512 and NEON run here.
    target = Target(host().triple, host().cpu, host().features, l2_bytes)
    vars(target).update(vector_bytes=vector_bytes, registers=registers)
    for dtype, tolerance in (("f4", 1e-5), ("f8", 1e-13)):
        *arrays, x = (a.astype(dtype) for a in (*weights, rng.normal(size=(333, 2))))
        (got,) = NativeProgram(graph_of(gd.jit(training_step).program(arrays, x)), target).bind({})(
            *arrays, x
        )
        np.testing.assert_allclose(got, training_step(arrays, x), atol=tolerance)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(64, 32), (32, 16), (16, 32)])
@pytest.mark.parametrize(("dtype", "inputs", "width"), [("f4", 7, 11), ("f8", 131, 67)])
def test_sums_over_rows_are_exact_on_integers(vector_bytes, registers, dtype, inputs, width, rng):
    def sums(x, w):
        return x.T @ (x @ w), gd.sum(x @ w, axis=0), gd.max(x, axis=0)

    target = Target(host().triple, host().cpu, host().features)
    vars(target).update(vector_bytes=vector_bytes, registers=registers)
    x, w = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(2111, inputs), (inputs, width)])
    got = NativeProgram(graph_of(gd.jit(sums).program(x, w)), target).bind({})(x, w)
    for own, want in zip(got, [x.T @ (x @ w), (x @ w).sum(0), x.max(0)], strict=True):
        assert np.array_equal(own, want)


def test_a_layers_products_share_a_call_though_one_is_ready_sooner(rng):
    def layer(x, w):
        padded = gd.concat([x[:, 1:] * 2, x[:, :1]], axis=1)
        return gd.sum((x @ w) * (gd.sin(padded) @ w))

    graph = graph_of(gd.jit(layer).program(rng.normal(size=(500, 6)), rng.normal(size=(6, 6))))
    calls = [call for step in NativeProgram(graph).steps for call in step.body]
    assert sum(isinstance(call.kernel, Product) for call in calls) == 1


@pytest.mark.parametrize(
    ("target", "machine_number"),
    [
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 183),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), 62),
    ],
)
def test_code_for_other_processors_compiles(target, machine_number, weights):
    graph = graph_of(gd.jit(training_step).program(weights, np.ones((333, 2))))
    steps = emit(schedule(rewritten(graph), target), target).steps
    kernels = {call.kernel: None for step in steps for call in step.calls()}
    sources = {source.name(target): source for source in map(machine.Source.of, kernels)}
    code = machine.object_code(machine.module_text(sources), target)
    assert code[:4] == b"\x7fELF" and code[18] == machine_number


def test_gradients_through_ranges_and_joins_of_rows_match_eager_mode(weights, rng):
    def step(weights, x, y):
        first, second = (gd.to_tensor(w, stop_gradient=False) for w in weights[:2])
        u = gd.tanh(gd.concat([gd.tanh(x @ first), gd.sin(y @ first)]) @ second)
        loss = gd.mean(u[:40] ** 2) + gd.mean((u[40:60] - u[60:80]) ** 2)
        return gd.concat(gd.grad(loss, [first, second]), axis=None)

    x, y = rng.normal(size=(70, 2)), rng.normal(size=(33, 2))
    np.testing.assert_allclose(gd.jit(step)(weights, x, y), step(weights, x, y), atol=1e-15)


def test_kernels_stay_short_when_a_derivative_runs_beside_a_long_chain():
    def slope(x):
        y = x = gd.to_tensor(x, stop_gradient=False)
        for _ in range(400):
            y = y + 0.001 * gd.sin(y)
        return gd.grad(y, x)[0]

    steps = NativeProgram(graph_of(gd.jit(slope).program(np.ones(50)))).steps
    assert max(len(call.kernel.expression.operations) for s in steps for call in s.body) < 400


@pytest.mark.parametrize("sizes", [[2, 8, 1], [1, 64, 1], [2, 30, 30, 1]])
def test_a_few_rows_are_still_the_rows_beside_an_optimisers_update(sizes):
    net = gd.nn.MLP(sizes)
    optimizer = gd.optim.Adam(net.parameters())
    step = gd.jit(lambda x: optimizer.minimize(gd.mean(net(x) ** 2)))
    assert step.explain(np.ones((5, sizes[0]))).count(" rows, in tiles") == 1
    assert "on 5 rows" in step.explain(np.ones((5, sizes[0])))


@pytest.mark.parametrize("columns", [[0, 1, 2, 3, 4, 5], [5, 0, 3, 3, 1], [2, 2, 2, 2]])
def test_the_gradients_of_many_columns_land_in_their_places(columns, rng):
    def gradient(x):
        x = gd.to_tensor(x, stop_gradient=False)
        return gd.grad(sum((k + 1) * x[:, c] ** 2 for k, c in enumerate(columns)), x)[0]

    x, weights = rng.normal(size=(20, 6)), np.bincount(columns, np.arange(len(columns)) + 1, 6)
    np.testing.assert_allclose(gd.jit(gradient)(x), 2 * weights * x)


@pytest.mark.parametrize("integer", ["int32", "int64"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_become_integers_by_dropping_the_fraction(dtype, integer):
    x = np.array([-2.9, -0.5, -0.0, 0.99, 7.5, 2.0**30, -(2.0**31), np.nan, np.inf, -1e30], dtype)
    got = gd.jit(lambda x: gd.astype(x, integer), strict=True)(np.tile(x, 5)).numpy()
    lowest = np.iinfo(integer).min
    assert got.tolist() == [-2, 0, 0, 0, 7, 2**30, -(2**31), lowest, lowest, lowest] * 5


def test_the_gradients_of_many_slices_are_joined_and_not_padded(rng):
    spans = [(start, start + 3) for start in range(0, 120, 4)] + [(4, 7), (5, 9), (119, 123)]

    def gradient(x):
        x = gd.to_tensor(x, stop_gradient=False)
        return gd.grad(sum(gd.sum(gd.sin(x[:, a:b])) for a, b in spans), x)[0]

    x, uses = rng.uniform(-1, 1, (50, 125)), np.zeros(125)
    for a, b in spans:
        uses[a:b] += 1
    np.testing.assert_allclose(gd.jit(gradient)(x).numpy(), uses * np.cos(x), atol=1e-15)
    joined = join_pads(graph_of(gd.jit(gradient).program(x)).outputs)
    assert sum(node.op is p.pad for node in toposort(joined)) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "bool"])
@pytest.mark.parametrize(("shape", "axis"), [((33,), 0), ((70, 65), 1), ((2, 256, 19), 1)])
def test_running_sums_are_native(shape, axis, dtype, rng):
    x = rng.integers(0, 3, shape).astype(dtype)
    got = gd.jit(lambda x: gd.cumsum(x, axis), strict=True)(x).numpy()
    np.testing.assert_array_equal(got, np.cumsum(x, axis), strict=True)


def test_a_running_sum_keeps_what_is_not_finite_from_earlier_entries():
    x = np.ones((3, 50))
    x[0, 37], x[1, 20], x[1, 41] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        want = np.cumsum(x, 1)
    np.testing.assert_array_equal(gd.jit(lambda x: gd.cumsum(x, 1), strict=True)(x).numpy(), want)


def lorenz(xp, state):
    for _ in range(40):
        x, y, z = state[:, 0], state[:, 1], state[:, 2]
        state = state + 0.01 * xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)
    return state


def test_many_steps_on_the_columns_of_a_state_run_in_tiles_with_no_sum(rng):
    state = rng.uniform(-1, 1, (4099, 3))
    compiled = gd.jit(lambda state: lorenz(gd, state))
    np.testing.assert_allclose(compiled(state), lorenz(np, state), rtol=1e-10)
    assert "on 4099 rows, in tiles" in compiled.explain(state)
    assert "in tiles" not in gd.jit(lambda state: state[:, 0] * state[:, 1]).explain(state)


@pytest.mark.parametrize("features", [(), (21,)])
def test_many_float32_terms_added_into_one_place_keep_their_digits(features):
    terms, places = np.full((100_000, *features), 0.1, "f4"), np.zeros(100_000, int)
    add = gd.jit(lambda x, at: gd.index_add(gd.zeros((3, *features), "float32"), 0, at, x))
    np.testing.assert_allclose(add(terms, places)[0], 100_000 * float(terms.flat[0]), rtol=1e-7)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sum(), lambda x: x.sum(0), lambda x: x.T.sum(1), lambda x: x.T @ x],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-7), ("f8", 5e-14)])
def test_long_sums_of_equal_terms_keep_their_digits(function, dtype, tolerance):
    x = np.full((300_001, 5), 0.1, dtype)
    want = function(x[:1].astype("f8")) * len(x)
    np.testing.assert_allclose(gd.jit(function)(x).numpy(), want, rtol=tolerance)


def test_a_small_network_on_three_sets_of_points_keeps_the_points_as_its_rows():
    net = gd.nn.MLP([2, 32, 32, 1])
    step = gd.jit(lambda *sets: gd.grad(sum(gd.mean(net(x) ** 2) for x in sets), net.parameters()))
    text = step.explain(*[np.ones((rows, 2)) for rows in (900, 800, 700)])
    assert "on 900 rows" in text and "on 32 rows" not in text
