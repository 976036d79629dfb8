import re

import numpy as np
import pytest

import gradatim as gd

level = None


class Average:
    def __init__(self):
        self.mean, self.last = gd.ones(()), gd.ones(())

    def assigning(self, x):
        self.mean = (self.mean + x) / 2

    def writing(self, x):
        self.mean += x
        self.mean.copy_(self.mean / 2)
        # What the function doesn't read first is only a record.
        self.last = 2 * x
        return self.last


def by_attribute():
    return Average().assigning


def by_closure():
    total = gd.ones(())

    def step(x):
        nonlocal total
        total = total + x

    return step


def by_global():
    global level
    level = gd.ones(())

    def step(x):
        global level
        level = level + x

    return step


def by_key():
    state = {"scale": gd.ones(())}

    def step(x):
        state["scale"] = state["scale"] * x

    return step


def by_place():
    states = [[None, gd.ones(())]]

    def step(x):
        states[0][1] = states[0][1] * x

    return step


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (by_attribute, "Average.mean"),
        (by_closure, "total"),
        (by_global, "level"),
        (by_key, "state['scale']"),
        (by_place, "states[0][1]"),
    ],
)
def test_state_that_is_advanced_by_assignment_gives_a_warning(make, label):
    with pytest.warns(UserWarning, match=re.escape(f"reads {label} and")) as caught:
        gd.jit(make())(3.0)
    assert [warning.filename for warning in caught] == [__file__]


def test_state_that_is_written_in_place_advances_with_no_warning():
    average = Average()
    step = gd.jit(average.writing)
    assert [step(3.0).item() for _ in range(2)] == [6, 6]
    assert average.mean.item() == 2.5


class Clock:
    def __init__(self):
        self.time, self.step, self.totals = 0.0, 0, {"calls": 0}

    def augmented(self, x):
        self.step += 1
        return x / self.step

    def assigned(self, x):
        y = x * self.time
        self.time = self.time + 0.5
        return y

    def keyed(self, x):
        self.totals["calls"] += 1
        return x if self.totals["calls"] < 100 else -x


def counting_closure(count):
    def step(x):
        nonlocal count
        count += 1
        return x * count

    return step


@pytest.mark.parametrize(
    ("function", "label"),
    [
        (Clock().augmented, "Clock.step"),
        (Clock().assigned, "Clock.time"),
        (Clock().keyed, "Clock.totals['calls']"),
        (counting_closure(0), "count"),
        (counting_closure(np.zeros(2)), "count"),
    ],
)
def test_a_counter_that_is_used_gives_a_warning(function, label):
    with pytest.warns(UserWarning, match=re.escape(f"uses {label} and advances")):
        gd.jit(function, backend="numpy")(3.0)


@pytest.mark.filterwarnings("ignore:.*advances it")
def test_a_counter_can_be_set_from_outside():
    clock = Clock()
    function = gd.jit(clock.augmented, backend="numpy")
    assert function(6.0).item() == 6
    clock.step = 2
    assert function(6.0).item() == 2


def test_a_counter_that_is_a_tensor_advances():
    clock = Clock()
    clock.step = gd.zeros(())
    function = gd.jit(clock.augmented, backend="numpy")
    assert [function(6.0).item() for _ in range(3)] == [6, 3, 2]


def test_counters_that_are_only_records_or_are_made_inside_give_no_warning():
    record, weight = Clock(), gd.nn.Parameter(1.0)
    optimizer = gd.optim.SGD([weight], lr=1.0)

    def train(x):
        record.step += 1
        (weight * x).backward()
        optimizer.step()

    def integrate(x):
        clock = Clock()
        return clock.augmented(x) + clock.augmented(x)

    gd.jit(train, backend="numpy")(3.0)
    assert weight.item() == -2
    assert gd.jit(integrate, backend="numpy")(2.0).item() == 3
