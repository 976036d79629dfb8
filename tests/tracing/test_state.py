"""What a compiled function reaches other than through its arguments."""

import copy
import functools
import gc
import pickle
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd

jit = functools.partial(gd.jit, backend="numpy")
scale = 2.0


def scaled(x):
    return x * scale


def test_rebinding_a_global_that_a_helper_names(monkeypatch):
    function = jit(lambda x: scaled(x) + 1)
    assert function(1.0).item() == 3
    monkeypatch.setitem(globals(), "scale", 5.0)
    assert function(1.0).item() == 6
    monkeypatch.setitem(globals(), "scaled", gd.negative)
    assert function(1.0).item() == 0


@pytest.mark.parametrize("kind", [float, np.array, gd.to_tensor])
def test_rebinding_a_closure_variable(kind):
    factor = kind(2.0)
    function = jit(lambda x: x * factor)
    assert function(1.0).item() == 2
    factor = kind(7.0)
    assert function(1.0).item() == 7


def test_closures_are_followed_on_a_frozen_heap():
    factor, offset = 2.0, 0.0

    def terms(x):
        yield x * factor
        yield x

    function = jit(lambda x: sum(terms(x)) + offset)
    gc.freeze()
    results = [function(1.0).item()]
    factor = 7.0
    results.append(function(1.0).item())
    offset = 10.0
    assert [*results, function(1.0).item()] == [3, 8, 18]


def test_a_sibling_closure_is_neither_watched_nor_kept():
    def make(weight):
        return lambda x: x * weight

    weight = gd.to_tensor(3.0)
    sibling, alive = make(weight), weakref.ref(weight)
    function = jit(make(2.0))
    assert function(1.0).item() == 2
    del sibling, weight
    gc.collect()
    assert alive() is None


def test_tensors_and_arrays_are_read_on_every_call(compiled):
    tensor, array, traces = gd.to_tensor([1.0, 1.0]), np.ones((2, 2)), []

    def helper(values):
        return gd.sum(values) / len(values)

    @compiled
    def function(x):
        traces.append(1)
        return (x * tensor + array[:, 0]) / array.shape[0] + helper(array)

    for k in range(12):
        tensor.copy_(k)
        array[...] = 2 * k
        assert_array_equal(function(2.0).numpy(), [6 * k] * 2)
    assert len(traces) == 1


def _via_alias(x, c):
    return x * c + x * c.max()


@pytest.mark.parametrize(
    "make",
    [
        lambda c: lambda x: x * (c + c),
        lambda c: lambda x: x * c + x * np.sqrt(c * c),
        lambda c: lambda x: x * c + x * float(c[0]),
        lambda c: lambda x: _via_alias(x, c),
        lambda c: lambda x, c=c: x * c + x * c.mean(),
        lambda c: functools.partial(_via_alias, c=c),
        lambda c: (lambda d: lambda x: x * d["c"] + x * abs(d["c"]))({"c": c}),
        lambda c: (lambda d: lambda x: x * d.c + x * d.c[0])(types.SimpleNamespace(c=c)),
        lambda c: (lambda d: lambda x: x * d[0] + x * d[0].max())([c]),
        lambda c: (lambda d: lambda x: x * d[0] + x * float(d[-1][0]))((c,)),
        lambda c: (lambda d: lambda x: x * d[0][0] + x * np.mean(d[0][0]))([[c]]),
        lambda c: (lambda d: lambda x: x * d[0][0] + x * (d[0][0] * 1).min())([[c]]),
        lambda c: (lambda d: lambda x: sum(x * d[i] + x * d[i][0] for i in [0]))([c]),
        lambda c: (lambda d: lambda x: sum(x * a + x * a[0] for a in d))([c, np.zeros(2)]),
    ],
)
def test_an_array_that_numpy_computes_with_is_never_stale(make):
    c = np.ones(2)
    function = jit(make(c))
    assert_array_equal(function(1.0).numpy(), [2, 2])
    c[...] = 3
    assert_array_equal(function(1.0).numpy(), [6, 6])


def test_arrays_in_a_list_are_refilled_without_a_new_trace():
    data, traces = [np.ones(2), np.ones(2)], []

    @jit
    def function(x):
        traces.append(data[0].shape)
        return x * data[0] + data[1]

    for k in range(3):
        data[0][...] = data[1][...] = k
        assert function(2.0).tolist() == [3 * k] * 2
    assert len(traces) == 1


def test_an_index_that_is_added_at_and_also_computed_with():
    index = np.array([0, 1])

    @jit
    def function(x):
        x[index] += 1
        return x * float(index[1])

    assert function(np.zeros(3)).tolist() == [1, 1, 0]
    index[1] = 2
    assert function(np.zeros(3)).tolist() == [2, 0, 2]


def test_an_array_that_the_function_reuses_as_a_buffer():
    def function(x):
        buffer = np.zeros(2)
        for k in (1, 2, 3):
            buffer[...] = k
            x = x * buffer
        return x

    assert_array_equal(jit(function)(1.0).numpy(), [6, 6])


def test_settings_in_objects_classes_and_small_containers():
    class Base:
        offset = 0.0

    class Model(Base):
        __slots__ = ("gain",)

        def __call__(self, x):
            return self.gain * x + self.offset + sum(weights) + options["bias"]

    model, weights, options = Model(), [0.0], {"bias": 0.0}
    model.gain = 1.0
    function = jit(model)
    results = [function(1.0).item()]
    model.gain = 2.0
    results.append(function(1.0).item())
    Base.offset = 10.0
    results.append(function(1.0).item())
    weights[0] = 100.0
    results.append(function(1.0).item())
    options["bias"] = 1000.0
    results.append(function(1.0).item())
    weights.append(10000.0)
    results.append(function(1.0).item())
    assert results == [1, 2, 12, 112, 1112, 11112]


def test_assigning_an_attribute_of_one_object_hides_no_other():
    class Term:
        def __init__(self, weight):
            self.weight = weight

    settings = Term(2.0)
    function = jit(lambda x: x * Term(settings.weight).weight)
    assert function(1.0).item() == 2
    settings.weight = 3.0
    assert function(1.0).item() == 3


def test_attributes_of_a_module():
    class Net(gd.nn.Module):
        def __init__(self):
            self.steps = [gd.negative]

        def forward(self, x):
            for step in self.steps:
                x = step(x)
            return x if self.training else 10 * x

    net = Net()
    function = jit(net)
    assert function(2.0).item() == -2
    net.eval()
    assert function(2.0).item() == -20
    net.steps.append(gd.square)
    assert function(2.0).item() == 40


def test_bookkeeping_on_a_module_causes_no_retrace():
    class Trainer(gd.nn.Module):
        def __init__(self):
            self.weight, self.gain = gd.nn.Parameter(1.0), 1.0
            self.epoch, self.losses = 0, []

        def forward(self, x):
            traces.append(1)
            return self.gain * self.weight * x

    traces, trainer = [], Trainer()
    function = jit(trainer)
    for _ in range(3):
        trainer.losses.append(function(2.0).item())
        trainer.epoch += 1
    trainer.gain = 3.0
    assert (trainer.losses, function(2.0).item(), len(traces)) == ([2, 2, 2], 6, 2)


def test_a_parameter_made_on_first_use_is_eager_and_replaceable():
    class Lazy(gd.nn.Module):
        weight = None

        def forward(self, x):
            if self.weight is None:
                self.weight = gd.nn.Parameter(gd.ones(x.shape) * 2)
            return x * self.weight

    net = Lazy()
    function = jit(net)
    assert function(np.ones(1)).item() == net.weight.item() == 2
    net.weight = gd.nn.Parameter([5.0])
    assert function(np.ones(1)).item() == 5


def test_stop_gradient_hooks_and_grad_mode_take_effect():
    a, b = (gd.to_tensor(value, stop_gradient=False) for value in (2.0, 3.0))

    @jit
    def gradients():
        a.clear_grad()
        b.clear_grad()
        (a * b).backward()
        return [0.0 if t.grad is None else t.grad for t in (a, b)]

    def read():
        return [g.item() for g in gradients()]

    assert read() == [3, 2]
    handle = a.register_hook(lambda g: 2 * g)
    assert read() == [6, 2]
    handle.remove()
    b.stop_gradient = True
    assert read() == [3, 0]
    b.stop_gradient = False
    assert read() == [3, 2]
    product = jit(lambda: a * b)
    with gd.no_grad():
        assert product().stop_gradient
    assert not product().stop_gradient


def test_grad_accumulates_across_calls_and_eager_code(compiled):
    w = gd.to_tensor(3.0, stop_gradient=False)
    accumulate = compiled(lambda x: (w * x).backward())
    accumulate(1.0)
    accumulate(2.0)
    (w * 4).backward()
    accumulate(8.0)
    assert w.grad.item() == 15
    w.clear_grad()
    accumulate(1.0)
    assert w.grad.item() == 1


def test_writes_to_arguments_and_captured_tensors_are_applied(compiled):
    total, x = gd.zeros(2), gd.to_tensor([1.0, 2.0])

    @compiled
    def function(x):
        total[...] += x
        x[0] = 10.0

    function(x)
    function(x)
    assert (total.tolist(), x.tolist()) == ([11, 4], [10, 2])


def test_a_tensor_with_history_can_be_written_to(mode):
    w, total = gd.to_tensor(2.0, stop_gradient=False), gd.zeros(())

    @mode
    def add(term, factor):
        assert not term.is_leaf
        term *= factor
        total[...] += term

    for factor in (1.0, 2.0, 3.0):
        add(w * w, factor)
    assert (total.item(), gd.grad(total, w)[0].item()) == (24, 24)


class Doubler(gd.nn.Module):
    def __init__(self):
        self.weight = gd.nn.Parameter(2.0)
        self.fast = gd.jit(self.forward, backend="numpy")

    def forward(self, x):
        return self.weight * x


@jit
def triple(x):
    return 3 * x


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_compiles_for_its_own_parameters(duplicate):
    net = Doubler()
    net.fast(1.0)
    twin = duplicate(net)
    twin.load_state_dict({"weight": 5.0})
    assert (net.fast(1.0).item(), twin.fast(1.0).item()) == (2, 5)
    assert duplicate(triple)(1.0).item() == 3


def test_a_failed_trace_changes_nothing():
    total = gd.to_tensor(1.0)

    def function(x):
        total.copy_(x)
        raise KeyError("halfway")

    with pytest.raises(KeyError):
        jit(function)(5.0)
    assert (total + 1).item() == 2


def test_random_numbers_are_those_of_eager_mode(compiled):
    def draw():
        return gd.random.uniform(-1, 1, 3) + gd.random.normal(0, 1, 3)

    gd.seed(1)
    expected = [draw().numpy() for _ in range(3)]
    function = compiled(draw)
    gd.seed(1)
    assert_allclose([function().numpy() for _ in range(3)], expected, atol=1e-15)


def test_a_generator_may_make_state_on_first_use(rng):
    state = {}

    @jit
    def function(x):
        if not state:
            state["weight"] = gd.nn.Parameter(rng.normal())
        return x * state["weight"]

    assert function(1.0).item() == function(1.0).item() == np.random.default_rng(0).normal()


def test_a_hooked_constant_gradient_can_be_passed_twice(mode):
    @mode
    def function(points):
        x = gd.to_tensor(points, stop_gradient=False)
        w = gd.to_tensor(points, stop_gradient=False)
        x.register_hook(lambda g: g * g)
        slope, _ = gd.grad(gd.sum(3 * x + w * w), [x, w], create_graph=True)
        return [gd.grad(gd.sum(slope * x), x, retain_graph=False)[0] for _ in range(2)]

    assert [g.tolist() for g in function(np.ones(1))] == [[81], [81]]


def test_a_trace_keeps_no_argument_alive():
    weight = gd.to_tensor(2.0, stop_gradient=False)
    function = jit(lambda a, b: (a * b * weight).sum())
    array, tensor = np.ones(3), gd.ones(3) * weight
    references = [weakref.ref(array), weakref.ref(tensor), weakref.ref(tensor._value)]
    assert function(array, tensor).item() == 12
    del array, tensor
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_old_traces_are_let_go():
    data = np.ones(3)
    function, first = jit(lambda x: x * data), weakref.ref(data)
    for k in range(6):
        assert function(1.0).tolist() == [1 - k] * 3
        data = data - 1
    gc.collect()
    assert first() is None


def test_replacing_any_layer_of_a_list():
    net = gd.nn.MLP([1, 1, 1], activation=gd.positive)
    function, x = jit(net), np.ones((1, 1))
    for index in (0, 1):
        function(x)
        net.layers[index] = gd.nn.Linear(1, 1)
        assert function(x).item() == net(x).item()


def test_a_write_to_a_view_goes_through(mode):
    x = gd.ones((2, 2))
    mode(lambda row: row.__setitem__(1, 0.0))(x[0])
    assert x.tolist() == [[1, 0], [1, 1]]


def _with_its_base(wrap):
    def function(row, grid):
        row[1] = 5.0
        grid[0, 0] = 7.0
        return grid + 0

    grid = gd.ones((2, 2))
    return wrap(function)(grid[0], grid), grid


def _after_its_base(wrap):
    grid = gd.ones((2, 2))
    row = grid[0]
    grid[0, 0] = 9.0
    wrap(_double)(row)
    return row, grid


def _overlapping(wrap):
    grid = gd.ones((2, 2))
    wrap(_double)(grid[0], grid.T[0])
    return (grid,)


def _double(*views):
    for view in views:
        view *= 2


@pytest.mark.parametrize("case", [_with_its_base, _after_its_base, _overlapping])
def test_a_write_to_an_entangled_view_is_never_lost(case):
    found = case(functools.partial(jit, strict=True))
    assert [x.tolist() for x in found] == [x.tolist() for x in case(lambda f: f)]


def test_writes_to_views_that_lie_apart_are_compiled():
    grid, function = gd.ones((2, 2), "complex128") * (1 + 3j), jit(_double, strict=True)
    top, bottom = grid
    function(top, bottom)
    function(top, bottom)
    function(grid.real, grid.imag)
    assert grid.tolist() == [[8 + 24j] * 2] * 2


def test_a_write_to_a_view_that_is_also_captured_goes_through():
    grid = gd.ones((2, 2))
    row = grid[0]
    jit(lambda x: x.copy_(row * 3))(row)
    assert grid.tolist() == [[3, 3], [1, 1]]


def _train(wrap, spelling):
    gd.seed(0)
    net = gd.nn.MLP([2, 6, 6, 1])
    optimizer = gd.optim.Adam(net.parameters(), lr=0.01)

    @wrap
    def step(points):
        x = gd.to_tensor(points, stop_gradient=False)
        u = net(x)
        first = gd.grad(u, x, create_graph=True)[0]
        u_xx = gd.grad(first[:, 0], x, create_graph=True)[0][:, 0]
        loss = gd.mean((first[:, 1] + u[:, 0] * first[:, 0] - 0.1 * u_xx - 1) ** 2)
        if spelling == "minimize":
            optimizer.minimize(loss)
        else:
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
        return loss

    rng, losses = np.random.default_rng(0), []
    for index in range(12):
        optimizer.lr *= 0.9
        if index == 5:
            optimizer.betas = (0.5, 0.9)
        net.layers[0].bias.stop_gradient = index in (7, 8)
        losses.append(step(rng.normal(size=(21, 2))).item())
    assert all(parameter.grad is None for parameter in net.parameters())
    return np.concatenate([losses, *[p.numpy().ravel() for p in net.parameters()]])


@pytest.mark.parametrize("spelling", ["minimize", "backward"])
def test_training_equals_eager_training(compiled, spelling):
    assert_allclose(_train(compiled, spelling), _train(lambda f: f, spelling), rtol=1e-9)


def test_an_argument_that_is_written_to_still_retains_its_grad(mode):
    y = gd.to_tensor(2.0, stop_gradient=False) * 1
    y.retain_grads()
    mode(_double)(y)
    (y * 3).backward()
    assert y.grad.item() == 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_computed_tensor_keeps_its_history(mode, duplicate):
    x = gd.to_tensor(2.0, stop_gradient=False)
    assert mode(lambda: gd.grad(duplicate(x * x) * x, x)[0])().item() == 12
