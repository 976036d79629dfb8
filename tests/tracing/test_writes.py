"""A compiled function leaves Python's objects as the plain one does, call after call."""

import collections
import dataclasses
import functools
import itertools
import math
import random
import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import qmc

import gradatim as gd
from gradatim.tracing import plans

jit = functools.partial(gd.jit, backend="numpy")


def plain(value):
    """Return nested state as lists, with the names of its types."""
    if isinstance(value, gd.Tensor | np.ndarray):
        return type(value).__name__, np.round(value.tolist(), 12).tolist()
    if isinstance(value, SimpleNamespace | dict):
        entries = value if isinstance(value, dict) else vars(value)
        return [(key, plain(item)) for key, item in entries.items()]
    return list(map(plain, value)) if isinstance(value, list | tuple | collections.deque) else value


def history(function, wrap):
    """Return the result and the state after each of several calls, with a reset among them."""
    gd.seed(1)
    s, seen = SimpleNamespace(), []
    compiled = wrap(lambda x: function(s, x))
    for call in range(9):
        if call in (0, 6):
            vars(s).clear()
            vars(s).update(ready=False, first=gd.zeros(()), mean=gd.ones(()), count=0, log=[])
            vars(s).update(table={}, buffer=np.ones(2), queue=collections.deque([1.0, 2.0, 3.0]))
        seen.append(plain([compiled(gd.to_tensor(call + 1.0)), s]))
    return seen


def a_first_call(s, x):
    if not s.ready:
        s.first.copy_(x)
        s.ready = True
    return x / s.first


def a_toggle(s, x):
    s.ready = not s.ready
    return x * s.ready


def a_new_tensor(s, x):
    s.mean = (s.mean + x) / 2
    s.last = {"terms": [x * 2, s.first], "name": "a"}


def a_log_of_tensors(s, x):
    s.log.append(x * 2)


def a_setting_for_a_while(s, x):
    s.count, before = 5, s.count
    y = x * s.count
    s.count = before
    return y


def a_deletion(s, x):
    s.table["a"] = x + 1
    vars(s).pop("mean", None)
    return s.table.pop("a")


def a_cache(s, x):
    if "grid" not in s.table:
        s.table["grid"] = np.linspace(0, 1, 3)
    return x * s.table["grid"]


def a_layer_on_first_use(s, x):
    if not s.log:
        s.log.append(gd.nn.Parameter(gd.random.normal(0, 1, ()) + x))
    return s.log[0] * gd.random.normal(0, 1, ())


def a_seed(s, x):
    before = gd.random.normal(0, 1, ())
    gd.seed(0)
    return before + x * gd.random.normal(0, 1, ())


def a_scratch_array(s, x):
    s.buffer[:] = 3
    return x * s.buffer


@pytest.mark.parametrize(
    "function", [value for name, value in globals().items() if name.startswith("a_")]
)
def test_writes_that_settle_are_repeated_with_no_warning(function):
    traces = []
    counted = history(lambda s, x: traces.append(1) or function(s, x), jit)
    assert counted == history(function, lambda f: f)
    assert len(traces) <= 4


def counts(s, x):
    s.count += 1
    return x / s.count


def reads_its_log(s, x):
    s.log.append(1.0)
    return x * len(s.log)


def advances_an_array(s, x):
    y = x * s.buffer
    s.buffer *= 2
    return y + s.buffer


def pops(s, x):
    s.queue.append(s.queue.popleft() + 3)
    return x * s.queue[0]


def stores_an_object(s, x):
    s.last = SimpleNamespace(loss=x * 2)
    return SimpleNamespace(loss=x * 3)


def stores_one_list_twice(s, x):
    s.a = s.b = [x * 2]
    return s.a


def fits(s, x):
    weight = gd.nn.Parameter(0.0)
    optimizer = gd.optim.SGD([weight], lr=0.25)
    for _ in range(2):
        optimizer.minimize((weight - x) ** 2)
    return weight


def makes_a_layer(s, x):
    noise = gd.random.normal(0, 1, ())
    return gd.nn.Linear(1, 1)(x[None]) + noise + gd.random.normal(0, 1, ())


def initialises(s, x):
    y = x * s.mean
    return y + gd.nn.init.normal_(s.mean)


@pytest.mark.parametrize(
    "function",
    [
        *(counts, reads_its_log, advances_an_array, pops, stores_an_object, stores_one_list_twice),
        *(fits, makes_a_layer, initialises),
    ],
)
def test_a_function_that_never_settles_is_right_and_says_so_once(function):
    with pytest.warns(UserWarning, match=re.escape(__file__) + r":\d+: .*every call") as caught:
        found = history(function, jit)
    assert found == history(function, lambda f: f)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="every call"):
        history(function, functools.partial(jit, strict=True))


def seeded(module):
    module.seed(0)
    return module.random


def from_torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return lambda: torch.rand(2).numpy()


def from_a_thread():
    table = [1.0]

    def draw():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: table.append(1.0) or len(table)).result()

    return draw


SOURCES = {
    "iterator": lambda: iter(np.arange(10.0).reshape(5, 2)).__next__,
    "generator": lambda: functools.partial(next, (k / 2 for k in range(9))),
    "count": lambda: functools.partial(next, itertools.count()),
    "sobol": lambda: functools.partial(qmc.Sobol(2, seed=0).random, 4),
    "numpy": lambda: np.random.default_rng(0).random,
    "numpy's own": lambda: seeded(np.random),
    "python": lambda: random.Random(0).random,
    "python's own": lambda: seeded(random),
    "torch": from_torch,
    "thread": from_a_thread,
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_state_in_native_code_is_read_on_every_call(make):
    source = make()
    expected = [np.multiply(2, source()).tolist() for _ in range(4)]
    source = make()
    compiled = jit(lambda x: x * source())
    with pytest.warns(UserWarning, match=re.escape(__file__) + r":\d+: .*gd\.random") as caught:
        assert [compiled(2.0).tolist() for _ in range(4)] == expected
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="every call"):
        jit(lambda x: x * source(), strict=True)(2.0)


@pytest.mark.parametrize(
    "source",
    [time.perf_counter, lambda: np.random.default_rng().random(), lambda: random.Random().random()],
)
def test_a_clock_or_the_systems_entropy_is_read_on_every_call(source):
    compiled = jit(lambda x: x * source())
    with pytest.warns(UserWarning, match="every call"):
        assert len({compiled(1.0).item() for _ in range(3)}) == 3


def test_a_file_is_read_on_every_call(tmp_path):
    path = str(tmp_path / "gain.npy")
    compiled = jit(lambda x: x * np.load(path))
    with pytest.warns(UserWarning, match=r"numpy\.load"):
        assert [np.save(path, k) or compiled(1.0).item() for k in (1.0, 2.0)] == [1, 2]


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_a_generator_that_is_seeded_inside_needs_no_new_trace(make):
    compiled = jit(lambda x: x + make(3).random(), strict=True)
    assert [compiled(0.0).item() for _ in range(2)] == [make(3).random()] * 2


def test_a_function_that_never_settles_is_planned_twice_at_most(monkeypatch):
    made, s = [], SimpleNamespace(count=10.0)
    lower = plans.lower
    monkeypatch.setattr(plans, "lower", lambda outputs: made.append(1) or lower(outputs))
    compiled = jit(lambda x: gd.grad(counts(s, x) ** 2, x)[0])
    with pytest.warns(UserWarning, match="reads and changes"):
        slopes = [compiled(gd.variable(1.0)).item() for _ in range(20)]
    assert slopes == pytest.approx([2 / k**2 for k in range(11, 31)], rel=1e-14)
    assert len(made) <= 3


def test_an_error_takes_back_what_was_written():
    s = SimpleNamespace(mean=gd.ones(()), table={"a": 1}, log=[])
    before = plain(s)

    def function(x):
        s.mean, s.new = x * 2, True
        s.table.clear()
        s.log.append(x)
        raise KeyError("halfway")

    with pytest.raises(KeyError):
        jit(function)(5.0)
    jit(functools.partial(a_new_tensor, SimpleNamespace(first=1, **vars(s)))).explain(5.0)
    assert plain(s) == before


def test_a_stored_tensor_keeps_its_history():
    w, terms = gd.variable(3.0), {}
    compiled = jit(lambda x: terms.update(loss=w * w * x))
    for x in (1.0, 2.0, 3.0):
        compiled(x)
        assert gd.grad(terms["loss"], w)[0].item() == 6 * x


def test_a_hook_that_is_left_on_a_tensor_is_not_lost():
    w = gd.variable(1.0)
    with pytest.warns(UserWarning, match="leaves a hook"):
        jit(lambda: w.register_hook(lambda g: 2 * g))()
    assert gd.grad(w * 1, w)[0].item() == 2


@dataclasses.dataclass(slots=True)
class Particle:
    x: object
    t: float


def advance(u, state, particle, log):
    u *= 2
    u[0] = state["v"][1]
    state["v"], state["old"] = state["v"] + u, state["v"]
    particle.x += 1
    particle.t += 0.5
    log[:] = [u, state]


@pytest.mark.parametrize("wrap", [jit, lambda f: gd.detect_anomaly()(jit(f))])
def test_writes_to_arguments_reach_them(wrap):
    def run(function):
        u, state, log = np.array([1.0, 2.0]), {"v": gd.ones(2)}, []
        particle = Particle(np.zeros(2), 0.0)
        for _ in range(4):
            log.clear()
            function(u, state, particle, log=log)
            assert log[0] is u and log[1] is state
        return plain([u, state, particle.x]), particle.t, type(particle.t)

    assert run(wrap(advance)) == run(advance)


def test_a_compiled_function_inside_another_passes_its_writes_on():
    u, state = np.ones(2), {"a": np.ones(2)}
    inner = jit(lambda u, state, x: state.update(b=x * u.__imul__(2)))
    outer = jit(lambda x: inner(u, state, x))
    with warnings.catch_warnings(action="ignore"):
        for k in (1, 2, 3):
            outer(3.0)
            assert (u[0], state["b"].tolist()) == (2**k, [3 * 2**k] * 2)


def double_and_add(a, b):
    a *= 2
    return a + b


def test_arguments_that_share_memory_are_given_as_they_are():
    compiled, u = jit(double_and_add), np.ones((2, 2))
    assert compiled(u[:, 0], u[:, 1]).tolist() == [3, 3]
    with pytest.warns(UserWarning, match="shares memory"):
        assert compiled(u[:, 1], u[:, 1]).tolist() == [4, 4]
    assert u.tolist() == [[2, 2], [2, 2]]


def test_a_container_that_is_both_given_and_captured():
    state = {"v": gd.ones(())}

    def function(given):
        given["v"] = given["v"] * 2
        return state["v"] + 0

    with pytest.warns(UserWarning, match="in another way"):
        assert jit(function)(state).item() == state["v"].item() == 2


def by_type(t):
    match t:
        case float(value):
            return value


@pytest.mark.parametrize("kind", [float, np.float64])
@pytest.mark.parametrize(
    "look",
    [
        lambda t: {0.5: 7.0}.get(t, 1.0),
        lambda t: {(1.0, True): 7.0}.get((2 * t, t > 0), 1.0),
        lambda t: {1.0: 7.0}.get(np.cos(t - 0.5), 1.0),
        lambda t: 2.0 if np.isscalar(t) else 3.0,
        lambda t: 2.0 * isinstance(t, float) + (type(t) is float) + hasattr(t, "shape"),
        lambda t: 2.0 if t in (0.5, 3.0) else 3.0,
        lambda t: max(t, 1.0) + round(t) + int(t) + math.ceil(t),
        lambda t: math.exp(-t) + np.linspace(0, t, 3)[1],
        lambda t: float(f"{t:.1f}") + len(str(t)) + t.is_integer(),
        by_type,
    ],
)
def test_python_sees_a_float_argument_as_it_is(look, kind):
    compiled = jit(lambda x, t: x * look(t))
    for t in map(kind, (0.5, 2.0, 0.5, 3.0)):
        assert compiled(gd.ones(()), t).item() == pytest.approx(look(t), rel=1e-15)


def test_a_branch_on_a_float_is_traced_once_for_each_side():
    traces = []

    @jit
    def function(t):
        traces.append(1)
        return 2 * t if np.isscalar(t) and t > 1 else -t

    times = np.linspace(0, 2, 21).tolist()
    assert [function(t).item() for t in times] == [2 * t if t > 1 else -t for t in times]
    assert len(traces) == 2


def test_a_compiled_module_is_still_a_submodule():
    class Net(gd.nn.Module):
        def __init__(self, wrap):
            self.body = wrap(gd.nn.Sequential(gd.nn.Linear(1, 2), gd.nn.Dropout(0.5)))

        def forward(self, x):
            return self.body(x)

    net, twin, x = Net(jit), Net(lambda f: f), np.ones((4, 1))
    twin.load_state_dict(net.state_dict())
    assert net.body.parameters() == net.parameters() != []
    assert net.eval()(x).tolist() == twin.eval()(x).tolist()
    for model in (net, twin):
        optimizer = gd.optim.SGD(model.parameters(), lr=0.1)
        jit(lambda model, optimizer: optimizer.minimize(gd.sum(model(x))))(model, optimizer)
    assert plain(net.state_dict()) == plain(twin.state_dict())
    net.body.training = True
    assert net.modules()[1].training


def test_it_may_store_a_container_from_outside_that_holds_itself():
    ring, state = {}, SimpleNamespace(current=None)
    ring["next"] = ring

    @jit
    def select(x):
        state.current = ring
        return 2 * x

    assert select(1.0).item() == 2
    assert state.current is ring
