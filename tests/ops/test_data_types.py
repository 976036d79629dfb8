import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gradatim as gd

DTYPES = gd.__array_namespace_info__().dtypes()


def test_result_type_is_what_arithmetic_gives():
    operands = [*[gd.ones((), dtype) for dtype in DTYPES.values()], True, 1, 1.0, 1j]
    for a, b in itertools.product(operands, repeat=2):
        assert gd.result_type(a, b) == gd.multiply(a, b).dtype == np.multiply(*_arrays(a, b)).dtype


def _arrays(*values):
    return [x.numpy() if isinstance(x, gd.Tensor) else x for x in values]


def test_limits_are_python_numbers():
    info = gd.finfo(gd.ones(2, "complex64"))
    assert (info.bits, info.eps, info.dtype) == (32, 2.0**-23, gd.float32)
    assert type(info.max) is float
    assert (gd.iinfo("int8").min, gd.iinfo(gd.uint64).max) == (-128, 2**64 - 1)
    for bad in (lambda: gd.finfo(gd.int32), lambda: gd.iinfo(gd.float32)):
        with pytest.raises(ValueError, match="32"):
            bad()


def test_kinds_and_casts():
    assert gd.can_cast(gd.ones(1, "uint8"), gd.int16)
    assert not gd.can_cast(gd.complex64, gd.float64)
    assert gd.isdtype(gd.uint8, ("bool", "integral"))
    assert not gd.isdtype(gd.bool, "numeric")
    assert list(gd.__array_namespace_info__().dtypes(kind="real floating")) == [
        "float32",
        "float64",
    ]


@pytest.mark.parametrize("xp", [np, torch, jnp])
@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "complex64"])
def test_dlpack_goes_both_ways(xp, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    theirs = xp.from_dlpack(gd.to_tensor(values)[:, ::-1].T)
    assert_array_equal(np.asarray(theirs), values[:, ::-1].T, strict=True)
    assert_array_equal(gd.from_dlpack(theirs.T).numpy(), values[:, ::-1], strict=True)


@pytest.mark.parametrize("xp", [np, torch])
def test_a_foreign_write_reaches_no_saved_value(xp):
    theirs = xp.ones(3, dtype=xp.float64)
    weight, x = gd.from_dlpack(theirs), gd.to_tensor(np.ones(3), stop_gradient=False)
    y = weight * x
    theirs += 1
    exported = xp.from_dlpack(weight)
    exported += 1
    assert_array_equal(gd.grad(y, x)[0], np.ones(3))


def test_dlpack_refuses_to_share_memory_or_to_drop_a_gradient():
    with pytest.raises(BufferError, match="detach"):
        torch.from_dlpack(gd.to_tensor([1.0], stop_gradient=False))
    with pytest.raises(BufferError, match="immutable"):
        np.from_dlpack(gd.ones(2), copy=False)
    with pytest.raises(BufferError, match="immutable"):
        gd.from_dlpack(np.ones(2), copy=False)
