import gc
import math
import weakref

import pytest

import gradatim as gd
from gradatim.core import signatures
from gradatim.core.dispatch import Specialization


def test_all_operators_share_one_bound(monkeypatch):
    def live():
        gc.collect()
        return [x for x in gc.get_objects() if type(x) is Specialization]

    monkeypatch.setattr(signatures, "MOST_SIGNATURES", 20)
    before = live()
    for size in range(301, 331):
        for function in (gd.sin, gd.sum, gd.flip, gd.cumsum, lambda x: x * x):
            function(gd.ones(size))
    assert 0 < len(set(live()) - set(before)) <= 20
    assert gd.sum(gd.ones(301)).item() == 301


def test_sizes_that_never_come_again_leave_little_even_with_the_collector_off():
    def step(size):
        x = gd.variable(gd.ones(size))
        (slope,) = gd.grad(gd.sum(gd.sin(x)), x, create_graph=True)
        assert gd.grad(gd.sum(slope), x)[0][-1].item() == pytest.approx(-math.sin(1))

    def live_after(sizes):
        for size in sizes:
            step(size)
        return sum(isinstance(x, Specialization) for x in gc.get_objects())

    gc.disable()
    try:
        assert live_after(range(1000, 1100)) + 20 > live_after(range(1100, 1300))
    finally:
        gc.enable()


def test_a_dropped_operator_keeps_none_of_its_arguments():
    class Setting:
        pass

    setting = Setting()
    alive = weakref.ref(setting)
    gd.operator(lambda x, setting: -x)(gd.ones(2), setting)
    del setting
    gc.collect()
    assert alive() is None
