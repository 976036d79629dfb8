"""Special values, and operands that are not tensors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd

SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-310, 1e308, -3.5])


@pytest.mark.parametrize(
    "name", ["abs", "negative", "square", "exp", "log", "sqrt", "sin", "cos", "tanh"]
)
def test_special_values_follow_ieee_without_a_warning(mode, name):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(SPECIAL)
    found = mode(getattr(gd, name))(SPECIAL).numpy()
    assert_allclose(found, expected, 1e-15)
    assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "pow", "less", "equal"])
def test_pairs_of_special_values_follow_ieee(mode, name):
    a, b = map(np.array, np.meshgrid(SPECIAL, SPECIAL))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, b)
    assert_allclose(mode(getattr(gd, name))(a, b).numpy(), expected, 1e-15, strict=True)


def test_a_product_with_zero_and_a_difference_with_itself_keep_nan(mode):
    for result in mode(lambda x: (0 * x, x - x))(np.array([np.inf, np.nan])):
        assert np.isnan(result.numpy()).all()


def test_operators_take_arrays_lists_and_scalars():
    assert_array_equal(gd.add(np.ones(2), [1, 2]), [2, 3])
    assert_array_equal(gd.stack([np.ones(2), [1, 2]]), [[1, 1], [1, 2]])
    assert_array_equal(gd.sum([[1, 2], [3, 4]], axis=0), [4, 6])
    assert_array_equal(gd.sum([gd.ones(2), gd.ones(2)], axis=0), [2, 2])
    assert_array_equal(gd.where([True, False], 1, 2.5), [1, 2.5])
    assert (gd.exp(0).item(), gd.pow(2, 3).item(), gd.mean(2.5).item()) == (1, 8, 2.5)


def test_quantiles_beside_infinities_and_nan(mode):
    x = np.array(
        [[1, 2, np.inf], [-np.inf, np.inf, np.inf], [1, np.nan, 0], [-1e308, 1e308, 1e308]]
    )
    found = mode(lambda x: gd.quantile(x, [0.25, 0.5, 1], axis=1))(x).numpy()
    expected = [[1.5, 2, np.inf], [np.nan, np.inf, np.inf], [np.nan] * 3, [0, 1e308, 1e308]]
    np.testing.assert_array_equal(found.T, expected)
    for q in (1.5, np.array([-0.1]), np.nan):
        with pytest.raises((ValueError, IndexError)):
            mode(lambda x, q: gd.quantile(x, q))(x, q)
