"""Compare native code with the same function, written for any namespace, run by NumPy."""

import numpy as np

import gradatim as gd


def check(function, x, w):
    got, want = gd.jit(lambda x, w: function(gd, x, w), strict=True)(x, w), function(np, x, w)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    tolerance = 300 * np.finfo(x.dtype).eps * max(1, np.abs(want).max(initial=0))
    np.testing.assert_allclose(got.numpy(), want, rtol=0, atol=tolerance)
