"""Sizes that change: no new trace, and the answers of the plain function."""

import collections
import dataclasses
import functools
import json
import math
import operator
import threading

import numpy as np
import pytest
from random_programs import fault_in, generated

import gradatim as gd
from gradatim.guards.symbols import Symbols
from gradatim.tracing import plans
from gradatim.tracing.call import TracedCall

SIZES = (40, 43, 47, 1, 46, 0, 45, 2, 44)


@pytest.fixture
def work(monkeypatch):
    """Counts the traces and the plans."""
    counts = collections.Counter()
    for kind in (TracedCall, plans.Plan):

        def counted(self, *args, _init=kind.__init__, _name=kind.__name__):
            counts[_name] += 1
            _init(self, *args)

        monkeypatch.setattr(kind, "__init__", counted)
    return counts


def rows(n, width=3):
    return np.random.default_rng(n).uniform(0.5, 1.5, (n, width))


def outcome(function, *args):
    gd.seed(0)
    try:
        leaves = gd.tree.leaves(function(*args))
    except (ArithmeticError, LookupError, ValueError) as error:
        return type(error)
    return [x.numpy() if isinstance(x, gd.Tensor) else x for x in leaves]


def assert_same(got, expected, exactly=False):
    if isinstance(expected, type):
        assert got is expected
        return
    assert len(got) == len(expected)
    for a, b in zip(got, expected, strict=True):
        if isinstance(b, np.ndarray | float):
            assert (a.shape, a.dtype) == (np.shape(b), np.asarray(b).dtype)
            np.testing.assert_allclose(
                a, b, rtol=0 if exactly else 1e-9, atol=1e-12 * (not exactly)
            )
        else:
            assert type(a) is type(b)
            assert a == b


@dataclasses.dataclass
class Grid:
    count: int


@functools.cache
def described(n):
    return type(n).__name__ + str(n)


def handled(x):
    try:
        return x[44]
    except IndexError:
        return x.sum(0)


def matched(x):
    match x.shape:
        case (45, _):
            return 1
        case (int(n), 3):
            return n
    return None


def written(x):
    y = gd.zeros((len(x) + 2, 3))
    y[1:-1] = x
    y[len(x) // 2] = 7.0
    y /= len(x) + 1
    return y


#: Each of these serves many sizes with one trace.
GENERAL = {
    "len": lambda x: x.sum() / (len(x) + 1),
    "branch": lambda x: x * 2 if x.shape[0] > 45 else x + 1,
    "equal": lambda x: (len(x) == 1, x.shape == (45, 3), len(x) in (44, 46), len(x) % 2 == 0),
    "half": lambda x: x[: len(x) // 2].sum(0),
    "halves": lambda x: x[: len(x) // 2].sum(0) - x[len(x) // 2 :].mean(),
    "last": lambda x: (x[-3:], x[1:-1], x[::2], x[::-1], x[5:100]),
    "fraction": lambda x: x[: int(0.8 * len(x))].sum() + x[math.ceil(len(x) / 3) :].sum(),
    "float": lambda x: x.astype("float32") * (1 / (len(x) + 1) ** 0.5) / math.sqrt(len(x) + 1),
    "float compared": lambda x: x * 2 if 1 / (len(x) + 1) < 0.022 else x,
    "returned": lambda x: (len(x), x.shape, x.size + 1, len(x) ** 2, len(x) / 2, {"n": len(x)}),
    "type": lambda x: (
        isinstance(len(x), int),
        type(x.shape[0]) is int,
        isinstance(x.size / 2, float),
    ),
    "shapes": lambda x: x.reshape(len(x) * 3) + gd.ones(x.size) + gd.zeros([x.shape[0] * 3]),
    "periodic": lambda x: x[(gd.arange(len(x)) + 1) % max(len(x), 1)].broadcast_to(x.shape),
    "counted": lambda x: x[:, 0] * gd.arange(len(x)) + gd.linspace(0, 1, len(x)),
    "summed": lambda x: gd.zeros(sum(len(part) for part in (x, x[1:])) + max(len(x), 45)),
    "record": lambda x: x * Grid(len(x)).count,
    "written": written,
    "draws": lambda x: x + gd.random.normal(0, 1, x.shape) + gd.random.uniform(0, 1, (len(x), 1)),
    "batch": lambda x: (x[gd.random.randint(0, len(x), 7)], x[gd.random.permutation(len(x))]),
    "rolled": lambda x: gd.roll(x, 1, 0) + gd.cumsum(x, 0),
    "matrices": lambda x: gd.func.grad(lambda a: gd.linalg.expm(a).sum())(x[:, None] * gd.eye(3)),
    "mapped": lambda x: gd.func.vmap(gd.func.grad(lambda row: gd.sum(row**3)))(x),
    "forward": lambda x: gd.func.jvp(lambda y: gd.tanh(y).mean(0), (x,), (x * x,)),
}
#: These need the number.
PINNED = {
    "numpy": lambda x: x[:, 0] * np.linspace(0, 1, len(x)),
    "numpy shape": lambda x: x + np.ones(x.shape) * np.prod(x.shape) + np.array([len(x), 1, 2]),
    "dict": lambda x: {45: 1, 46: 2, 47: 3}.get(len(x), 0) + {len(x): 5}.get(43, 0),
    "keyed": lambda x: ({x.shape: 1}.get((44, 3)), len({len(x), 50}), len({*x.shape, 46})),
    "text": lambda x: (f"{len(x)} {x.shape} {1 / (len(x) + 1):.3}", str(x.shape), "%d" % len(x)),  # noqa: UP031
    "format": lambda x: "{0.shape}".format(x),  # noqa: UP030, UP032
    "json": lambda x: json.dumps({"shape": list(x.shape), "n": len(x) / 3}),
    "loop": lambda x: sum((x[i] * i for i in range(len(x) % 4)), gd.zeros(3)),
    "method": lambda x: (len(x).bit_length(), len(x) & 1, -len(x) >> 1, [0] * len(x)),
    "as float": lambda x: (len(x) == 45.0, x.shape == (46.0, 3), len(x) > 44.5),
    "getter": lambda x: len(set(map(operator.attrgetter("shape"), [x, gd.zeros((47, 3))]))),
    "cached": lambda x: described(len(x)),
    "sorted": lambda x: sorted([len(x), 45, 44.5], key=lambda n: -n),
    "zipped": lambda x: list(dict(zip(x.shape, "ab", strict=True))),
    "power": lambda x: x ** (len(x) % 3),
    "divided": lambda x: x * (1 / (len(x) - 45)),
    "handled": handled,
    "matched": matched,
    "iterated": lambda x: [row.sum() for row in x[:48]][-2:],
}


@pytest.mark.filterwarnings("ignore:.*has been traced")
@pytest.mark.parametrize("name", [*GENERAL, *PINNED])
def test_every_size_gives_what_the_plain_function_does(name):
    function = (GENERAL | PINNED)[name]
    compiled = gd.jit(function, backend="numpy")
    for n in SIZES:
        got = outcome(compiled, rows(n))
        assert_same(got, outcome(function, gd.to_tensor(rows(n))))
        assert_same(got, outcome(gd.jit(function, backend="numpy"), rows(n)), exactly=True)


@pytest.mark.parametrize("name", GENERAL)
def test_a_new_size_needs_no_trace(name, work):
    compiled = gd.jit(GENERAL[name], backend="numpy")
    for n in (200, 203, 206):
        compiled(rows(n))
    work.clear()
    for n in range(210, 240):
        compiled(rows(n))
    assert not work


class Holder:
    pass


def laplacian(net, points):
    x = gd.variable(points)
    u = net(x)
    (du,) = gd.grad(u, x, create_graph=True)
    return u, sum(gd.grad(du[:, i], x, create_graph=True)[0][:, i] for i in range(2))


def stacked(net, inside, edge):
    u, residual = laplacian(net, gd.concat([inside, edge]))
    n = len(inside)
    return gd.mean((residual[:n] - 1) ** 2) + gd.mean(u[n:] ** 2)


def by_calculus(net, inside, edge):
    x = gd.variable(inside)
    return gd.mean(gd.calculus.laplacian(net(x), x) ** 2) + gd.sum(net(edge) ** 2) / len(edge)


def forces(net, positions, edges):
    x = gd.variable(positions)
    first, second = ((gd.asarray(edges[:, i]) * 29).astype("int64") for i in range(2))
    messages = net(x[first] - x[second])
    atoms = gd.index_add(gd.zeros((x.shape[0], 1)), 0, first, messages)
    (force,) = gd.grad(gd.sum(gd.tanh(atoms)), x, create_graph=True)
    return gd.mean(force**2)


def training(loss, how):
    """Return a maker of steps, each of the same new network."""

    def make():
        gd.seed(0)
        net, holder = gd.nn.MLP([2, 8, 8, 1]), Holder()
        optimizer = gd.optim.Adam(net.parameters(), lr=0.01)

        def body(*arrays):
            value = loss(net, *(arrays or (holder.a, holder.b)))
            optimizer.minimize(value)
            return value

        def step(run, a, b):
            holder.a, holder.b = map(gd.to_tensor, (a, b)) if "tensors" in how else (a, b)
            return run() if "captured" in how else run(holder.a, holder.b)

        return body, step

    return make


@pytest.mark.parametrize(
    ("loss", "how", "backend"),
    [
        (stacked, "arrays", "native"),
        (stacked, "captured tensors", "numpy"),
        (by_calculus, "tensors", "numpy"),
        (forces, "captured arrays", "native"),
    ],
)
def test_training_has_the_bits_of_fixed_sizes_with_no_new_work(loss, how, backend, work):
    make = training(loss, how)
    (body, step), (other_body, other_step) = make(), make()
    compiled = gd.jit(body, backend)
    for turn, (n, m) in enumerate([(300, 70), (311, 75), (322, 71), (305, 90)]):
        a, b = rows(n, 2), rows(m, 2) - 0.5
        work.clear()
        got = step(compiled, a, b).item()
        assert turn < 3 or not work
        assert got == other_step(gd.jit(other_body, backend), a, b).item()


def test_an_int_argument_is_a_size(work):
    def body(x, n, epoch):
        return x[:n].sum(0) * (epoch > 10) + gd.random.uniform(0, 1, (n, 3)).sum(0) * epoch

    compiled = gd.jit(body, backend="numpy")
    for n, epoch in [(20, 11), (21, 12), (25, 13), (-3, 14), (22, 5), (70, -2), (24, 2**40)]:
        x = rows(abs(n) + 30)
        assert_same(outcome(compiled, x, n, epoch), outcome(body, gd.to_tensor(x), n, epoch))
    work.clear()
    compiled(rows(90), 33, 17)
    assert not work


def test_sizes_that_are_equal_by_chance_may_part():
    def body(x, y, z):
        return gd.concat([x, y]) * z, x.sum(0) + y.sum(0), len(x) == len(y)

    compiled = gd.jit(body, backend="numpy")
    for n, m, k in [
        (9, 9, 18),
        (7, 7, 14),
        (8, 5, 13),
        (6, 9, 15),
        (6, 6, 12),
        (6, 9, 16),
        (4, 7, 1),
    ]:
        arrays = rows(n), rows(m) + 1, rows(k)
        assert_same(outcome(compiled, *arrays), outcome(body, *map(gd.to_tensor, arrays)))


@pytest.mark.filterwarnings("ignore:.*has been traced")
@pytest.mark.parametrize("convert", [np.asarray, gd.to_tensor])
@pytest.mark.parametrize(
    "body",
    [
        lambda h: gd.sum(h.x) / len(h.x) + h.x.shape[0] + h.x.size,
        lambda h: gd.zeros_like(h.x) + getattr(h.x, "shape")[0],  # noqa: B009
        lambda h: gd.concat([h.x[:, :1], h.x[1:, 1:2]]).sum() + h.x[-1, 0],
        lambda h: gd.sum(np.sqrt(h.x)) + len(list(h.x)) + np.shape(h.x)[0],
        lambda h: (gd.mean(h.x), gd.var(h.x), type(h.x) in (np.ndarray, gd.Tensor)),
    ],
)
def test_captured_sizes_are_never_stale(body, convert):
    holder = Holder()
    compiled = gd.jit(lambda: body(holder), backend="numpy")
    for n in (10, 12, 15, 11, 1, 12):
        holder.x = convert(np.ones((n, 3)))
        assert_same(outcome(compiled), outcome(body, holder))
        assert type(holder.x) in (np.ndarray, gd.Tensor)


def test_another_thread_sees_the_real_shape(monkeypatch):
    holder, seen, restore = Holder(), [], Symbols.restore

    def look_and_restore(symbols):
        if symbols.tensors:
            thread = threading.Thread(target=lambda: seen.append((holder.x * 2).shape))
            thread.start()
            thread.join()
        restore(symbols)

    monkeypatch.setattr(Symbols, "restore", look_and_restore)
    compiled = gd.jit(lambda: holder.x * len(holder.x), backend="numpy")
    for n in (10, 12):
        holder.x = gd.ones(n)
        assert compiled().tolist() == [n] * n
    assert seen == [(12,)]


@pytest.mark.filterwarnings("ignore:.*(has been traced|runs on every call)")
@pytest.mark.parametrize("deed", ["iterator", "counter", "array", "generator", "finally"])
def test_a_fallback_repeats_no_side_effect(deed, capsys):
    numbers, state, array, log = iter(range(100)), Holder(), np.zeros(1), []
    state.count, generator = 0, np.random.default_rng(0)

    def body(x):
        print("rows", len(x))
        log.append("traced")
        if len(x) > 20:
            if deed == "iterator":
                next(numbers)
            elif deed == "counter":
                state.count += 1
            elif deed == "array":
                array[0] += 1
            elif deed == "generator":
                generator.random()
            else:
                try:
                    next(numbers)
                finally:
                    state.count += 1
        return x[:, 0] * np.ones(len(x))

    compiled = gd.jit(body, backend="numpy")
    for n in (10, 21, 22):
        compiled(rows(n))
    assert capsys.readouterr().out == "rows 10\nrows 21\nrows 22\n"
    assert log == ["traced"] * 3
    done = {
        "iterator": next(numbers),
        "counter": state.count,
        "finally": state.count,
        "array": array[0],
        "generator": list(np.random.default_rng(0).random(9)).index(generator.random()),
    }
    assert done[deed] == 2


COUNT = 0


class Settings:
    __slots__ = ("__dict__", "slot")
    shared = 9

    @property
    def doubled(self):
        return 2 * self.n

    def reset(self):
        self.n = 9
        return self.n

    def advance(self):
        self.n += 1
        return self.n


@pytest.mark.filterwarnings("ignore:.*(has been traced|runs on every call)")
@pytest.mark.parametrize(
    ("read", "is_free"),
    [
        (
            lambda s, cell: s.n + s.slot + s.doubled + COUNT + cell() + s.table["n"] + s.items[0],
            True,
        ),
        (lambda s, cell: s.n + len(str(s.n)) + len(range(COUNT)), False),
        (lambda s, cell: s.n + getattr(s, "slot") + vars(s)["n"] + s.table.get("n"), False),  # noqa: B009
        (lambda s, cell: s.table["n"] + sum(s.table.values()) + s.items[0] + max(s.items), False),
        (lambda s, cell: s.shared + Settings.shared + s.items[-1], False),
        (lambda s, cell: s.n + s.reset() + s.n, False),
        (lambda s, cell: s.advance() + s.advance(), True),
    ],
)
def test_an_int_from_outside_is_a_size(read, is_free, work, monkeypatch):
    def outcomes(convert):
        settings, found, local = Settings(), [], 0

        def cell():
            return local

        function = convert(lambda: gd.sum(gd.arange(read(settings, cell))))
        for turn, n in enumerate((20, 21, 9, 23, 9, 30, 31)):
            work.clear()
            settings.n, settings.slot, local = n, n + 100, n + 200
            settings.table, settings.items = {"n": n + 300, "m": 1}, [n + 400, n]
            monkeypatch.setitem(globals(), "COUNT", n + 500)
            monkeypatch.setattr(Settings, "shared", n)
            found.append((function().item(), settings.n, type(settings.n)))
            assert turn < 5 or not (is_free and work["TracedCall"])
        return found

    assert outcomes(functools.partial(gd.jit, backend="numpy")) == outcomes(lambda f: f)


def test_a_stored_size_is_a_number(work):
    state, log = Holder(), []

    def body(x):
        state.n = len(x)
        log.append((x.shape, 1 / len(x)))
        return x.sum()

    compiled = gd.jit(body, backend="numpy")
    for n in range(10, 30):
        compiled(rows(n))
        assert state.n == n
        assert type(state.n) is type(log[-1][0][0]) is int
    assert log == [((n, 3), 1 / n) for n in range(10, 30)]
    assert work["TracedCall"] <= 3


def test_a_gradient_passes_through_from_outside(work):
    w = gd.variable([1.0, 2.0, 3.0])
    compiled = gd.jit(lambda x: (x[1:] * w) ** 3 / len(x), backend="numpy")
    for turn, n in enumerate((1000, 1020, 1050, 2, 1070, 1010)):
        work.clear()
        x = gd.variable(rows(n))
        (first,) = gd.grad(compiled(x), x, create_graph=True)
        (second,) = gd.grad(first, w)
        assert turn < 4 or not work
        np.testing.assert_allclose(
            second.numpy(), 9 * w.numpy() ** 2 * (rows(n)[1:] ** 2).sum(0) / n
        )


def test_views_and_gradients_of_arguments_follow_their_sizes():
    def body(x, data):
        (x * data.reshape(-1)[: len(x)]).sum().backward()
        data *= 2

    compiled = gd.jit(body, backend="numpy")
    for n in (10, 12, 15, 11):
        x, base = gd.variable(np.ones(n)), gd.ones((30, 3))
        for _ in range(2):
            compiled(x, base[:n, :2])
        assert x.grad.tolist() == [3] * n
        assert base.sum().item() == 90 + 6 * n


def test_a_returned_view_shows_later_writes():
    compiled = gd.jit(lambda x: x[len(x) // 2 :], backend="numpy")
    for n in (11, 13, 17):
        x = gd.zeros(n)
        view = compiled(x)
        x[-1] = 5.0
        assert view.tolist() == [0] * (n // 2) + [5]


def test_custom_rules_and_hooks_get_numbers():
    @gd.func.custom_jvp
    def scaled(x):
        return x

    scaled.defjvp(lambda primals, tangents: (primals[0], tangents[0] * len(str(len(primals[0])))))

    def body(x):
        y = scaled(x)
        y.register_hook(lambda gradient: gradient * len(gradient))
        return y * 1

    for function, factor in ((body, lambda n: n), (scaled, lambda n: 1)):
        compiled = gd.jit(function, backend="numpy")
        for n in (8, 9, 12, 7):
            x = gd.variable(np.ones(n))
            assert gd.grad(compiled(x), x)[0].tolist() == [factor(n) * len(str(n))] * n


def test_an_error_names_numbers():
    compiled = gd.jit(lambda x, y: x + y, backend="numpy")
    for n in (10, 11):
        compiled(rows(n), rows(n))
    with pytest.raises(ValueError, match=r"\(12, 3\) and \(13, 3\)"):
        compiled(rows(12), rows(13))


def test_an_optimiser_runs_on_new_points_with_no_trace(work):
    w = gd.variable([0.0, 0.0, 0.0])
    for optimizer, function in (
        (gd.optim.LBFGS([w]), lambda x: gd.mean((x @ w - x[:, 0]) ** 2)),
        (gd.optim.SSBroyden([w]), lambda x: gd.sum((x @ w - x[:, 0]) ** 2)),
    ):
        for turn, n in enumerate((200, 203, 207, 211)):
            with gd.no_grad():
                w.copy_(0.0)
            work.clear()
            optimizer.run(function, rows(n), max_iter=30)
            np.testing.assert_allclose(w.numpy(), [1, 0, 0], atol=1e-4)
            assert turn < 2 or not work


def test_a_shape_that_depends_on_a_captured_array_follows_it():
    labels = np.array([1, 1, 2])
    compiled = gd.jit(lambda: gd.unique_values(labels), backend="numpy")
    assert compiled().tolist() == [1, 2]
    labels[1] = 3
    assert compiled().tolist() == [1, 2, 3]


def test_an_operator_may_compare_a_float_argument():
    @gd.operator
    def switched(x, t):
        return gd.where(t > 1, x, -x)

    compiled = gd.jit(lambda x, t: switched(x, t / len(x)), backend="numpy")
    for n, t in [(5, 6.0), (7, 6.0), (8, 9.0)]:
        assert compiled(np.ones(n), t).tolist() == [1 if t > n else -1] * n


@pytest.mark.parametrize("seed", [207, 222])
def test_masks_of_rows_are_folded_as_with_numbers(seed):
    program = dataclasses.replace(generated(seed, "physics"), modes=("changing sizes, native",))
    assert fault_in(program) is None
