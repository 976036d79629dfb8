"""The table of operators under `vmap` and in Taylor mode."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from old_operator_table import OTHERS, SMOOTH

import gradatim as gd


@pytest.mark.parametrize("case", SMOOTH + OTHERS, ids=str)
def test_vmap_matches_a_loop_in_numpy(case, rng):
    function, count = case.function, len(case.shapes)
    examples = [case.arrays(rng) for _ in range(3)]
    everything = range(count)
    for mapped in {tuple(everything), *[(index,) for index in everything]}:
        calls = [[(e if i in mapped else examples[0])[i] for i in everything] for e in examples]
        args = [
            np.stack([call[i] for call in calls], axis=-1) if i in mapped else calls[0][i]
            for i in everything
        ]
        axes = [-1 if i in mapped else None for i in everything]
        result = gd.func.vmap(lambda *xs: function(gd, *xs), axes)(*args)
        expected = np.stack([function(np, *call) for call in calls])
        assert result.shape == expected.shape
        assert_allclose(result.numpy(), expected, rtol=1e-12)


class Precise:
    """NumPy on arrays of mpmath's numbers."""

    def __getattr__(self, name):
        if name in ("exp", "log", "sqrt", "sin", "cos", "tanh"):
            return np.vectorize(getattr(mpmath, name), otypes=[object])
        return getattr(np, name)


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_taylor_matches_mpmath(case, rng):
    arrays, directions, function = case.arrays(rng), case.arrays(rng), case.function
    weights = rng.normal(size=np.shape(function(np, *arrays)))

    def exact(t):
        pairs = zip(arrays, directions, strict=True)
        moved = [np.array(a.astype(object) + d.astype(object) * mpmath.mpf(t)) for a, d in pairs]
        return mpmath.mpf(np.sum(function(Precise(), *moved) ** 3 * weights.astype(object)))

    series = gd.func.taylor(
        lambda xs: (function(gd, *xs) ** 3 * weights).sum(), arrays, 4, directions
    )
    expected = [float(mpmath.diff(exact, 0, n)) for n in range(5)]
    assert_allclose([term.item() for term in series], expected, rtol=1e-10, atol=1e-11)
