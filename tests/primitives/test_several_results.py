"""Tuples, and the selection mask of a maximum."""

import operator

import numpy as np
import pytest

import gradatim as gd
from gradatim import primitives as p
from gradatim.ir import array_type, pick, placeholder, toposort
from gradatim.prim import ops

X = np.array([[1.0, 3, 3], [np.nan, 1, 2], [-np.inf, -np.inf, -np.inf], [0, np.inf, -2]])


def test_equal_calls_and_their_picks_are_one_node():
    a = placeholder(array_type((3, 2), np.dtype(float)))
    q, r = p.results(p.qr(a))
    assert (q.shape, r.shape) == ((3, 2), (2, 2))
    assert pick(p.qr(a), 1) is r


def test_a_primitive_gives_its_results_apart(rng):
    a = rng.normal(size=(3, 3))
    for found, expected in zip(ops.slogdet_p(a), np.linalg.slogdet(a), strict=True):
        np.testing.assert_allclose(found.numpy(), expected)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_comparisons_with_an_extreme_agree_with_numpy(name, backend):
    def compare(x):
        bound = getattr(x, name)(axis=1, keepdims=True)
        return [getattr(operator, op)(x, bound) for op in ("eq", "ne", "lt", "le", "gt", "ge")]

    for found, expected in zip(gd.jit(compare, backend=backend)(X), compare(X), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected)


def test_the_mask_of_a_maximum_reads_only_its_argument():
    x = placeholder(array_type((4, 3), np.dtype(float)))
    top = p.reduce_max(x, axes=(1,))
    assert top not in toposort([p.less(x, p.reduce_max.restore(top, top))])
