import re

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


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (by_attribute, "self.mean"),
        (by_closure, "total"),
        (by_global, "level"),
        (by_key, "state['scale']"),
    ],
)
def test_state_that_is_advanced_by_assignment_gives_a_warning(make, label):
    with pytest.warns(UserWarning, match=re.escape(f"{label}.copy_")) as caught:
        gd.jit(make())(3.0)
    assert [warning.filename for warning in caught] == [__file__]


def test_state_that_is_written_in_place_advances_with_no_warning():
    average = Average()
    step = gd.jit(average.writing)
    assert [step(3.0).item() for _ in range(2)] == [6, 6]
    assert average.mean.item() == 2.5
