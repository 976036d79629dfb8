"""A change to what a compiled function reads must show, whatever else the function assigns."""

import collections
import functools
from types import SimpleNamespace

import numpy as np
import pytest

import gradatim as gd

jit = functools.partial(gd.jit, backend="numpy")


def a_dict_beside_one_that_is_filled():
    weights = {"pde": 1.0}

    def loss(x):
        terms = {}
        terms["pde"] = weights["pde"] * x
        return terms["pde"]

    return loss, lambda: weights.update(pde=5.0)


def a_setting_beside_a_count():
    state = {"calls": 0, "gain": 1.0}

    def function(x):
        state["calls"] += 1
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


@pytest.mark.parametrize(
    "make",
    [
        a_dict_beside_one_that_is_filled,
        a_setting_beside_a_count,
        a_list_beside_one_that_grows,
        an_attribute_that_is_copied,
        an_attribute_made_on_first_use,
        a_variable_assigned_in_a_branch_not_taken,
        a_key_that_is_renamed,
        a_variable_that_a_custom_rule_reads,
        a_set,
        a_deque,
        a_method_that_only_the_library_calls,
        a_computed_name,
        an_attribute_that_was_missing,
    ],
)
def test_a_change_takes_effect_as_in_eager_mode(make):
    function, change = make()
    compiled, x = jit(function), gd.to_tensor(2.0)
    before = compiled(x).item()
    change()
    assert before != compiled(x).item() == function(x).item()


def test_records_that_functions_share_cause_no_retrace():
    counts, logs, seen = {"f": 0, "g": 0}, {"f": [], "g": []}, set()

    @jit
    def f(x):
        counts["f"] += 1
        logs["f"].append(x.shape)
        seen.add(x.shape)
        return x

    @jit
    def g(x):
        counts["g"] += 1
        logs["g"].append(x.shape)
        return x

    for rows in (1, 2, 1, 2):
        g(f(np.ones(rows)))
    assert counts == {"f": 2, "g": 2}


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
