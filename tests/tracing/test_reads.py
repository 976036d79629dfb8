"""A change to what a compiled function reads must show, whatever else the function assigns."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import operator
import os
import statistics
import sys
import warnings
import weakref
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import gradatim as gd

jit = functools.partial(gd.jit, backend="numpy")


def a_dict_beside_one_that_is_filled():
    weights = {"pde": 1.0}

    def loss(x):
        terms = {}
        terms["pde"] = weights["pde"] * x
        return terms["pde"]

    return loss, lambda: weights.update(pde=5.0)


def a_setting_beside_a_record():
    state = {"gain": 1.0}

    def function(x):
        state["last"] = 2 * x
        return state["gain"] * x

    return function, lambda: state.update(gain=5.0)


def a_list_beside_one_that_grows():
    boundaries = [np.ones(())]

    def loss(x):
        terms = []
        for points in boundaries:
            terms.append(points * x)
            terms.append(x)
        return sum(terms)

    return loss, lambda: boundaries.append(np.ones(()))


def an_attribute_that_is_copied():
    settings = SimpleNamespace(gain=1.0)

    def function(x):
        copy = SimpleNamespace()
        copy.gain = settings.gain
        return copy.gain * x

    return function, lambda: setattr(settings, "gain", 4.0)


def an_attribute_made_on_first_use():
    class Net(gd.nn.Module):
        def __init__(self):
            self.gain = None

        def forward(self, x):
            if self.gain is None:
                self.gain = 2.0
            return self.gain * x

    net = Net()
    return net, lambda: setattr(net, "gain", 4.0)


def a_variable_assigned_in_a_branch_not_taken():
    gain = 1.0

    def function(x):
        nonlocal gain
        if gain < 0:
            gain = 0.0
        return gain * x

    def change():
        nonlocal gain
        gain = 3.0

    return function, change


def a_key_that_is_renamed():
    terms = {2: 1.0}

    def polynomial(x):
        return sum(c * x**k for k, c in terms.items())

    return polynomial, lambda: terms.update({3: terms.pop(2)})


def a_set():
    active = {"pde"}
    return lambda x: 2 * x if "data" in active else x, lambda: active.add("data")


def a_deque():
    recent = collections.deque([1.0], maxlen=1)
    return lambda x: x * recent[-1], lambda: recent.append(3.0)


def a_method_that_only_the_library_calls():
    class Net(gd.nn.Module):
        def forward(self, x):
            return x

    return Net(), lambda: setattr(Net, "forward", lambda self, x: 3 * x)


def a_computed_name():
    settings, index = SimpleNamespace(w_0=1.0), 0
    return lambda x: x * getattr(settings, f"w_{index}"), lambda: setattr(settings, "w_0", 3.0)


def an_attribute_that_was_missing():
    settings = SimpleNamespace()
    return lambda x: x * getattr(settings, "gain", 1.0), lambda: setattr(settings, "gain", 3.0)


def a_variable_that_a_custom_rule_reads():
    gain = 1.0
    square = gd.func.custom_jvp(gd.square)
    square.defjvp(lambda xs, ts: (square(*xs), gain * ts[0]))

    def slope(x):
        x = gd.to_tensor(x, stop_gradient=False)
        return gd.grad(square(x), x)[0]

    def change():
        nonlocal gain
        gain = 3.0

    return slope, change


def a_property_used_as_an_operand_and_by_numpy():
    class Data:
        _y = np.ones(())
        y = property(lambda self: self._y)

    data = Data()
    return lambda x: (x - data.y) ** 2 / data.y**2, lambda: data.y.fill(4)


def an_entry_of_a_long_list():
    weights = [1.0] * 5000
    return lambda x: x * weights[3], lambda: weights.__setitem__(3, 2.0)


def the_sum_of_a_long_list():
    weights = [1.0] * 5000
    return lambda x: x * sum(weights), lambda: weights.__setitem__(4000, 2.0)


def a_user_dict():
    config = collections.UserDict(nu=1.0)
    return lambda x: x * config["nu"], lambda: config.update(nu=2.0)


def a_chain_of_maps():
    first = {}
    config = collections.ChainMap(first, {"nu": 1.0})
    return lambda x: x * config["nu"], lambda: first.update(nu=2.0)


def a_read_only_mapping():
    table = {"nu": 1.0}
    config, values = MappingProxyType(table), table.values()
    return lambda x: x * config.get("nu") + sum(values), lambda: table.update(nu=2.0)


def an_attribute_of_a_base_class():
    class Fluid:
        viscosity = 1.0

    class Water(Fluid):
        def __call__(self, x):
            return x * super().viscosity

    return Water(), lambda: setattr(Fluid, "viscosity", 2.0)


def a_helper_whose_code_is_replaced():
    def helper(x):
        return 2 * x

    return lambda x: helper(x), lambda: setattr(helper, "__code__", (lambda x: 3 * x).__code__)


def a_default():
    def helper(x, *, gain=2.0):
        return gain * x

    return lambda x: helper(x), lambda: helper.__kwdefaults__.update(gain=3.0)


def an_attribute_of_a_function():
    def function(x):
        return function.gain * x

    function.gain = 1.0
    return function, lambda: setattr(function, "gain", 3.0)


def a_new_class():
    class One:
        def __rmul__(self, x):
            return x

    class Two:
        def __rmul__(self, x):
            return 2 * x

    factor = One()
    return lambda x: x * factor, lambda: setattr(factor, "__class__", Two)


def a_special_method():
    class Table:
        def __getitem__(self, key):
            return 1.0

    table = Table()
    return lambda x: x * table[0], lambda: setattr(Table, "__getitem__", lambda self, key: 2.0)


def attributes_that_are_served_by_a_method():
    class Config:
        def __getattr__(self, name):
            return values[name]

    config, values = Config(), {"nu": 1.0}
    return lambda x: x * config.nu, lambda: values.update(nu=2.0)


def a_descriptor():
    class Field:
        value = 1.0

        def __get__(self, instance, owner):
            return self.value

    field = Field()
    config = type("Config", (), {"nu": field})()
    return lambda x: x * config.nu, lambda: setattr(field, "value", 2.0)


def an_enumeration():
    Mode = enum.Enum("Mode", "PLAIN DOUBLE")
    state = [Mode.PLAIN]
    return lambda x: 2 * x if state[0] is Mode.DOUBLE else x, lambda: state.insert(0, Mode.DOUBLE)


def two_objects_that_become_one():
    pair = [[], []]
    return lambda x: 2 * x if pair[0] is pair[1] else x, lambda: pair.insert(0, pair[0])


def a_module_that_is_imported_inside():
    module = sys.modules["settings_for_a_test"] = ModuleType("settings_for_a_test")
    module.nu = 1.0

    def function(x):
        from settings_for_a_test import nu

        return x * nu

    return function, lambda: setattr(module, "nu", 2.0)


def the_environment():
    os.environ["GAIN_FOR_A_TEST"] = "1"
    return (
        lambda x: x * float(os.getenv("GAIN_FOR_A_TEST")),
        lambda: os.environ.update(GAIN_FOR_A_TEST="2"),
    )


def a_context_variable():
    gain = contextvars.ContextVar("gain", default=1.0)
    return lambda x: x * gain.get(), lambda: gain.set(2.0)


def a_weak_reference():
    class Config:
        nu = 1.0

    config = Config()
    reference = weakref.ref(config)
    return lambda x: x * reference().nu, lambda: setattr(config, "nu", 2.0)


def what_a_cache_holds():
    table = functools.cache(lambda n: gd.ones(n))
    return lambda x: gd.sum(x * table(3)), lambda: table(3).copy_(2.0)


def a_sparse_matrix():
    matrix = scipy.sparse.csr_array(np.eye(2))
    return lambda x: gd.sum(x * (matrix @ np.ones(2))), lambda: matrix.data.fill(3)


def arrays_that_a_generator_gives_to_sum():
    arrays = [np.ones(()), np.ones(())]
    return lambda x: x * arrays[0] * sum(a for a in arrays), lambda: arrays[0].fill(3)


def an_entry_of_an_array_in_nested_lists():
    data = [[None, np.ones(6)]]
    return lambda x: gd.sum(x * data[0][1]) * float(data[0][1][5]), lambda: data[0][1].fill(3)


def a_mask():
    mask = np.array([True, False, False])
    return lambda x: gd.sum((x * np.arange(1.0, 4))[mask]), lambda: mask.fill(True)


def the_bounds_of_a_draw():
    low, high = np.ones(1), np.ones(1)
    return lambda x: x * gd.random.uniform(low, high, 1), lambda: (low.fill(3), high.fill(3))


def a_function_inside_a_transform():
    gains = [1.0]
    return gd.func.grad(gd.jit(lambda x: gains[0] * x * x)), lambda: gains.insert(0, 2.0)


def an_operator():
    class Fluid:
        nu = 1.0

        @gd.operator
        def drag(self, x):
            return self.nu * x

    fluid = Fluid()
    return fluid.drag, lambda: setattr(fluid, "nu", 2.0)


def the_parameters_of_a_module():
    net = gd.nn.Module()
    net.a, net.others = gd.nn.Parameter(1.0), [1.0]
    return lambda x: x * sum(net.parameters()), lambda: net.others.append(gd.nn.Parameter(2.0))


def a_formula_in_text():
    scope, offset = {"gains": [1.0]}, [0.0]

    def function(x):
        return eval("gains[0] * x", scope, {"x": x}) + eval("offset[0]" if offset else "")

    return function, lambda: (scope["gains"].insert(0, 2.0), offset.insert(0, 1.0))


def a_function_that_only_native_code_knows():
    gains = [1.0]
    gain = np.frompyfunc(lambda k: gains[k], 1, 1)
    return lambda x: x * gain(0), lambda: gains.insert(0, 2.0)


def a_table_with_weak_keys():
    first, second = Settings, type("Other", (), {})
    table, keys = weakref.WeakKeyDictionary({first: 1.0, second: 2.0}), [first, second]
    return lambda x: x * table[keys[0]], keys.reverse


def a_dict_whose_keys_are_attributes():
    class Config(dict):
        __getattr__, __setattr__ = dict.get, dict.__setitem__

    config = Config(nu=1.0)
    return lambda x: x * config.nu, lambda: setattr(config, "nu", 2.0)


def a_property_in_native_code():
    class Config:
        _nu, nu = 1.0, property(operator.attrgetter("_nu"))

    config = Config()
    return lambda x: x * config.nu, lambda: setattr(config, "_nu", 2.0)


def a_special_method_in_native_code():
    gains = [1.0]
    table = type("Table", (), {"__getitem__": gains.__getitem__})()
    return lambda x: x * table[0], lambda: gains.insert(0, 2.0)


def an_object_whose_call_is_compiled():
    class Model:
        gain = 1.0

        @gd.jit
        def __call__(self, x):
            return self.gain * x

    model = Model()
    return model, lambda: setattr(model, "gain", 2.0)


def a_pylayer():
    class Scale(gd.PyLayer):
        gain = 1.0
        forward = staticmethod(lambda ctx, x: x * Scale.gain)

    return Scale.apply, lambda: setattr(Scale, "gain", 2.0)


def a_partial_whose_arguments_hold_more_than_it_reads():
    state = {"gain": 1.0, "rng": np.random.default_rng(0)}
    loss = functools.partial(lambda state, x: state["gain"] * x**2, state)
    return gd.func.grad(loss), lambda: state.update(gain=5.0)


def a_class_that_is_given_another_base():
    class Weak:
        gain = 1.0

    class Strong:
        gain = 5.0

    class Model(Weak):
        pass

    model = Model()
    return lambda x: model.gain * x, lambda: setattr(Model, "__bases__", (Strong,))


def a_keyword_of_a_partial_that_the_library_calls():
    loss = functools.partial(lambda x, gain: gain * x**2, gain=1.0)
    return gd.func.grad(loss), lambda: loss.keywords.update(gain=5.0)


def a_partial_of_a_standard_function_that_native_code_calls():
    values = [1.0, 2.0]
    mean = functools.partial(statistics.fmean, values)
    return lambda x: x * next(iter(mean, None)), lambda: values.append(6.0)


@dataclasses.dataclass
class Settings:
    nu: float = 1.0


def by_reflection(read):
    def make():
        settings = Settings()
        return lambda x: x * read(settings), lambda: setattr(settings, "nu", 2.0)

    return make


def by_matching(settings):
    match settings:
        case Settings(nu=nu):
            return nu


REFLECTIONS = [
    operator.attrgetter("nu"),
    by_matching,
    lambda s: vars(s)["nu"],
    lambda s: sum(s.__dict__.values()),
    lambda s: float("{0.nu}".format(s)),  # noqa: UP030, UP032
    lambda s: float(f"{s}"[12:-1]),
    lambda s: functools.reduce(getattr, ["nu"], s),
    lambda s: copy.copy(s).nu,
    lambda s: copy.deepcopy(s).nu,
    lambda s: dataclasses.asdict(s)["nu"],
    lambda s: dataclasses.replace(s).nu,
    lambda s: (lambda nu: nu)(**vars(s)),
    lambda s: 1.0 + (s == Settings()),
]
CASES = [
    value
    for name, value in list(globals().items())
    if name.startswith(("a_", "an_", "the_", "two_", "what_", "arrays_", "attributes_"))
]


@pytest.mark.parametrize("make", [*CASES, *map(by_reflection, REFLECTIONS)])
def test_a_change_takes_effect_as_in_eager_mode(make):
    function, change = make()
    traces, x = [], gd.to_tensor(2.0)
    compiled = jit(lambda x: traces.append(1) or function(x), strict=True)
    before = [compiled(x).item() for _ in range(5)]
    assert before == [function(x).item()] * 5
    assert len(traces) <= 2
    change()
    assert before[0] != compiled(x).item() == function(x).item()


def test_an_operator_follows_what_it_reads_and_is_recorded_once_for_each_value():
    settings, table, records = Settings(), np.ones(2), []

    @gd.operator
    def drag(x):
        records.append(1)
        return settings.nu * x * table

    x, slopes = gd.variable(1.0), []
    for settings.nu, table[0] in [(1.0, 1), (1.0, 1), (2.0, 1), (1.0, 1), (2.0, 3)]:
        slopes.append(gd.grad(drag(x), x)[0].item())
    assert (slopes, len(records)) == ([2, 2, 4, 2, 8], 3)


def test_an_operator_follows_what_its_custom_rule_reads():
    settings, square = Settings(), gd.func.custom_jvp(gd.square)
    square.defjvp(lambda xs, ts: (square(*xs), settings.nu * ts[0]))
    slope = gd.func.grad(gd.operator(lambda x: square(x)))
    assert [slope(3.0).item() for settings.nu in (1.0, 2.0)] == [1, 2]


def test_an_operator_that_cannot_be_guarded_is_right_and_says_so_once():
    gains = iter([1.0, 2.0, 3.0])
    scaled = gd.operator(lambda x: x * next(gains))
    with pytest.warns(UserWarning, match="uses gains") as caught:
        assert [scaled(gd.ones(())).item() for _ in range(3)] == [1, 2, 3]
    assert len(caught) == 1


def test_a_warning_names_the_call_if_none_of_the_users_code_has_begun():
    rng = np.random.default_rng(0)
    compiled = jit(functools.partial(gd.func.grad(lambda x, rng: x * x), rng=rng))
    with pytest.warns(UserWarning, match="test_reads.py:.* uses"):
        assert compiled(2.0).item() == 4


def test_an_ordinary_step_is_traced_once_whatever_changes_beside_what_it_reads():
    class Trainer(gd.nn.Module):
        def __init__(self):
            self.net, self.settings = gd.nn.MLP([1, 4, 1]), Settings()
            self.optimizer = gd.optim.Adam(self.parameters())
            self.state = {"weight": 2.0, "epoch": 0, "rng": np.random.default_rng(0)}
            self.data, self.losses, self.step = np.ones((8, 2)), [], 0

        @gd.jit(backend="numpy")
        def train_once(self, rate):
            traces.append(1)
            print(self.state, file=sys.stderr)
            self.zero_grad()
            misfit = self.net(self.data[:, :1]) - self.data.T[1].reshape(-1, 1)
            loss = self.settings.nu * self.state["weight"] * gd.mean(misfit**2)
            loss.backward()
            self.optimizer.lr = rate
            self.optimizer.step()
            return loss

    traces, trainer = [], Trainer()
    for trainer.step in range(12):
        trainer.state["epoch"] += 1
        trainer.data = trainer.state["rng"].normal(size=(8, 2))
        misfit = trainer.net(trainer.data[:, :1]).numpy() - trainer.data[:, 1:]
        trainer.losses.append(trainer.train_once(0.1 / (1 + trainer.step)))
        assert trainer.losses[-1].item() == pytest.approx(2 * np.mean(misfit**2), rel=1e-12)
    assert len(traces) == 1


def test_arrays_that_are_only_passed_about_are_refilled_without_a_new_trace():
    batch, traces = {"x": np.ones(2), "ends": [(np.ones(2), np.ones(2))]}, []

    def columns():
        return batch.get("x"), batch["x"][::-1]

    @jit
    def function(x):
        traces.append(1)
        terms = [a * x + b for a, b in batch["ends"]]
        for _, column in enumerate(columns()):
            terms.append(gd.concat([column, np.asarray(column)])[: len(column)])
        return sum(terms)

    for k in range(3):
        for array in (batch["x"], *batch["ends"][0]):
            array.fill(k)
        assert function(2.0).tolist() == [5 * k] * 2
    assert len(traces) == 1


def test_a_captured_array_that_gains_a_mask_is_refused():
    array = np.ma.array([1.0, 2.0])
    function = jit(lambda x: x * array)
    assert function(2.0).tolist() == [2, 4]
    array[0] = np.ma.masked
    with pytest.raises(TypeError, match="no mask"):
        function(2.0)


def test_a_function_with_hundreds_of_names():
    scope = {f"g{k}": 1.0 for k in range(300)}
    exec(f"def function(x): return x * ({' + '.join(scope)})", scope)
    compiled = jit(scope["function"])
    assert compiled(1.0).item() == 300
    scope["g299"] = 2.0
    assert compiled(1.0).item() == 301


def test_logs_that_functions_share_cause_no_retrace():
    logs = {"f": [], "g": []}

    @jit
    def f(x):
        logs["f"].append(x.shape)
        return x

    @jit
    def g(x):
        logs["g"].append(x.shape)
        return x

    for rows in (1, 2, 1, 2):
        g(f(np.ones(rows)))
    assert logs == {"f": [(1,), (2,)], "g": [(1,), (2,)]}


def test_bookkeeping_beside_a_spelled_getattr_causes_no_retrace():
    trainer, traces = SimpleNamespace(epoch=0), []

    @jit
    def function(x):
        traces.append(1)
        return x * getattr(trainer, "gain", 1.0)

    for trainer.epoch in range(3):
        function(1.0)
    assert len(traces) == 1


def test_a_proxy_that_is_reached_but_not_used_is_left_alone():
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError("unbound")

    settings = SimpleNamespace(gain=2.0, request=Proxy())
    assert jit(lambda x: x * settings.gain)(1.0).item() == 2


def test_a_cache_that_the_function_makes_costs_no_trace():
    # A function whose Python runs on every call warns, which fails the test.
    settings = {"factor": 2.0}

    @gd.jit
    def powers(x):
        @functools.cache
        def power(n):
            return x if n == 1 else settings["factor"] * power(n - 1) * x

        return power(3) + power(2)

    assert [powers(np.array(x)).item() for x in (1.0, 2.0, 3.0)] == [6, 40, 126]
    settings["factor"] = 1.0
    assert powers(np.array(2.0)).item() == 12


def test_a_cache_from_outside_is_read_on_every_call():
    settings = {"factor": 2.0}
    factor = functools.cache(lambda: settings["factor"])
    scaled = gd.jit(lambda x: factor() * x)
    with warnings.catch_warnings(action="ignore"):
        for expected in (2, 2, 2, 3, 3):
            if expected != settings["factor"]:
                settings["factor"] = 3.0
                factor.cache_clear()
            assert scaled(np.array(1.0)).item() == expected
