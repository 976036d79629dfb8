"""Grad mode, anomaly detection and random numbers."""

import inspect
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd


def leaf(data):
    return gd.to_tensor(data, stop_gradient=False)


def keeps_history():
    return (leaf(1.0) * 2).requires_grad


def test_grad_modes_nest_as_contexts_and_decorators():
    with gd.no_grad():
        assert not keeps_history()
        with gd.enable_grad():
            assert keeps_history()
        assert gd.enable_grad()(keeps_history)() and gd.enable_grad(keeps_history)()
    assert not gd.no_grad()(keeps_history)() and not gd.no_grad(keeps_history)()
    with pytest.raises(KeyError), gd.no_grad():
        raise KeyError
    assert keeps_history()


def test_a_decorated_generator_has_the_mode_only_while_it_runs():
    @gd.no_grad()
    def modes():
        received = yield keeps_history()
        yield received, keeps_history()

    generator = modes()
    assert [next(generator), keeps_history(), generator.send(3)] == [False, True, (3, False)]


def test_grad_mode_belongs_to_one_thread():
    seen = []
    with gd.no_grad():
        thread = threading.Thread(target=lambda: seen.append(keeps_history()))
        thread.start()
        thread.join()
    assert seen == [True]


def test_an_anomaly_names_the_operator_and_its_line():
    x = leaf([1.0, -1.0])
    line = inspect.currentframe().f_lineno + 2
    with gd.detect_anomaly(), pytest.raises(FloatingPointError, match=rf"log.*context\.py:{line}"):
        gd.sin(gd.log(x))
    assert np.isnan(gd.log(x).numpy()[1])


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_anomaly_on_the_way_back_names_the_forward_line(create_graph):
    x = leaf([0.0])
    with gd.detect_anomaly():
        root, line = gd.sqrt(x), inspect.currentframe().f_lineno
        y = root * 0
        with pytest.raises(FloatingPointError, match=rf"sqrt_grad.*context\.py:{line}"):
            gd.grad(y, x, create_graph=create_graph)


def test_a_nan_that_a_mask_hides_is_no_anomaly():
    x = leaf([0.0, 4.0])
    with gd.detect_anomaly():
        assert_allclose(gd.grad(gd.where(x > 0, gd.sqrt(x) * 0, x), x)[0], [1, 0])


def test_an_anomaly_in_a_written_backward_is_found():
    class Broken(gd.PyLayer):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, g: np.array(np.nan))

    x = leaf(1.0)
    with gd.detect_anomaly(), pytest.raises(FloatingPointError, match=r"Broken.*context\.py"):
        Broken.apply(x).backward()


def test_a_seed_repeats_random_numbers_in_every_mode(mode):
    def draw():
        return gd.random.uniform(-1, 3, (2, 3)), gd.random.normal(1, 2, 4, "float32")

    gd.seed(5)
    expected = [draw(), draw()]
    gd.seed(5)
    compiled = mode(draw)
    for pair in expected:
        uniform, normal = compiled()
        assert_allclose(uniform.numpy(), pair[0].numpy(), 1e-14, strict=True)
        assert_allclose(normal.numpy(), pair[1].numpy(), 1e-6, strict=True)
    assert not np.array_equal(expected[0][0], expected[1][0])


def test_random_numbers_have_the_moments_asked_for():
    gd.seed(0)
    uniform = gd.random.uniform([-1, 10], [3, 11], (20_000, 2)).numpy()
    normal = gd.random.normal(1, 2, 20_000).numpy()
    assert_allclose([uniform.min(0), uniform.max(0)], [[-1, 10], [3, 11]], atol=0.01)
    assert_allclose([uniform[:, 0].mean(), normal.mean(), normal.std()], [1, 1, 2], atol=0.05)
    assert_array_equal(gd.random.normal(3, 0, ()), 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gd.random.uniform(0, 1, 3, "int32"), "floating"),
        (lambda: gd.random.normal(0, 1, (-1,)), "negative"),
        (lambda: gd.random.normal(0, -1, 3), "std"),
        (lambda: gd.random.uniform(np.zeros((2, 3)), 1, 3), r"\(2, 3\)"),
    ],
)
def test_bad_random_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
