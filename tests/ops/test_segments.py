import numpy as np
import pytest

import gradatim as gd

each_mode = pytest.mark.parametrize("mode", [lambda f: f, gd.jit], ids=["eager", "compiled"])


@each_mode
@pytest.mark.parametrize("function", [gd.segment_sum, gd.segment_max])
@pytest.mark.parametrize("bad", [-1, 3])
def test_an_index_outside_the_segments_raises(function, bad, mode):
    with pytest.raises(IndexError, match=f"index {bad} is"):
        mode(lambda x, index: function(x, index, 3))(np.ones((2, 20)), np.array([0, bad]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gd.segment_sum([1.0, 2.0], [0], 1), ValueError, "one entry for each row"),
        (lambda: gd.segment_sum([1.0], [0.0], 1), TypeError, "must be integers"),
        (lambda: gd.segment_sum([1.0], [0], -1), ValueError, "must not be negative"),
        (lambda: gd.segment_max([1j], [0], 1), TypeError, "no order"),
        (lambda: gd.top_k([1.0, 2.0], 3), ValueError, "k must be from 0 to"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each_mode
def test_maxima_with_ties_nan_and_an_empty_segment(mode):
    def maxima_and_slopes(x):
        value, back = gd.func.vjp(lambda x: gd.segment_max(x, np.array([0, 0, 0, 2, 2, 3]), 4), x)
        return value, back(gd.ones_like(value))[0]

    value, slopes = mode(maxima_and_slopes)(np.array([2.0, 1.0, 2.0, np.nan, 5.0, -7.0]))
    np.testing.assert_array_equal(value, [2, -np.inf, np.nan, -7])
    np.testing.assert_array_equal(slopes, [0.5, 0, 0.5, np.nan, np.nan, 1])


def test_a_static_program_takes_any_number_of_rows_and_segments():
    program = gd.static.Program()
    with gd.static.program_guard(program):
        x, index = gd.static.data("x", [None], "float64"), gd.static.data("i", [None], "int64")
        results = [f(x[index], index, x.shape[0]) for f in (gd.segment_sum, gd.segment_max)]
    feed = {"x": np.array([3.0, 5.0, 7.0]), "i": np.array([2, 0, 2, 2])}
    sums, maxima = gd.static.Executor().run(program, feed=feed, fetch_list=results)
    assert (sums.tolist(), maxima.tolist()) == ([3, 0, 21], [3, -np.inf, 7])
