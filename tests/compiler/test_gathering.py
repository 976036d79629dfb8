"""Native reads, writes, sorts and searches against NumPy's."""

import numpy as np
import pytest
import torch

import gradatim as gd


def written(xp, x, columns, picks):
    y = x * 1
    y[:, columns] = xp.sin(x[:, columns[::-1]])
    return y


def as_table(xp, x, columns, picks):
    return x[0][picks]


FUNCTIONS = {
    "columns": lambda xp, x, columns, picks: x[:, columns] - x[:, [0, 4, 1]][:, columns // 2],
    "written": written,
    "in each row": lambda xp, x, columns, picks: xp.take_along_axis(xp.sin(x), picks, axis=1),
    "table": as_table,
    "along rows": lambda xp, x, columns, picks: xp.sin(x)[picks[:, 0] % x.shape[0]] * x,
    "flags": lambda xp, x, columns, picks: xp.where((x > 0)[:, columns], x[:, :1], 2),
    "sorted": lambda xp, x, columns, picks: xp.sort(x, axis=1) * xp.argmax(x, axis=1)[:, None],
    "searched": lambda xp, x, columns, picks: xp.sin(x[0])[xp.searchsorted(xp.sort(x[0, 1:]), x)],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("summed", [False, True], ids=["whole", "tiles"])
@pytest.mark.parametrize(("rows", "dtype"), [(5, "f8"), (8403, "f4")])
def test_values_and_gradients_match_numpy(name, summed, rows, dtype, rng):
    x = rng.uniform(-1, 1, (rows, 5)).astype(dtype)
    args = x, np.array([4, -1, 0, 2, 2, -5], np.int32), rng.integers(-5, 5, (rows, 3))

    def f(xp, *args):
        y = FUNCTIONS[name](xp, *args)
        return xp.sum(y * y, axis=1) if summed else y

    def with_gradient(x, *indices):
        y, pull_back = gd.func.vjp(lambda x: f(gd, x, *indices), x)
        return y, pull_back(gd.cos(y))[0]

    y, gradient = gd.jit(with_gradient, strict=True)(*args)
    tolerance = 300 * np.finfo(dtype).eps
    np.testing.assert_allclose(y.numpy(), f(np, *args), rtol=tolerance, atol=tolerance)
    expected = gd.jit(with_gradient, backend="numpy")(*args)[1].numpy()
    np.testing.assert_allclose(gradient.numpy(), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("size", [1, 2, 7, 8, 9])
def test_ties_and_nan_are_ordered_as_in_numpy(size, rng):
    x = rng.choice([-np.inf, -0.0, 0.0, 1, 2, np.inf, np.nan], (40, size))

    def f(xp, x):
        found = [xp.searchsorted(xp.sort(x[0]), x, side=side) for side in ("left", "right")]
        return *found, xp.argsort(x, stable=True), xp.argmax(x, axis=1), xp.argmin(x, axis=1)

    for got, want in zip(gd.jit(lambda x: f(gd, x), strict=True)(x), f(np, x), strict=True):
        np.testing.assert_array_equal(got.numpy(), want)


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize("computed", [False, True])
def test_a_bad_index_given_to_the_primitives_raises(size, computed):
    ops, shift = gd.prim.ops, int(computed)
    for f in (
        lambda x, i: ops.gather_p(x, i + shift if computed else i, axis=0),
        lambda x, i: gd.concat([ops.scatter_add_p(gd.ones(2), i + shift, axis=0, size=3), x]),
    ):
        with pytest.raises(IndexError):
            gd.jit(f)(np.ones(size), np.array([0, 2**40]))


FIRST, SECOND = np.triu_indices(3, 1)


def pairs(xp, h):
    positions = h.reshape(-1, 3, 2)
    return ((positions[:, FIRST] - positions[:, SECOND]) ** 2).sum(2)


#: Each is one function, or ours and PyTorch's.
ON_FEATURES = {
    "list": [lambda xp, h: h[:, [0, 5, 2, 2]]],
    "pairs": [pairs],
    "flip": [lambda xp, h: xp.flip(h, (1,)) * h],
    "roll": [lambda xp, h: xp.roll(h, 2, 1) * h],
    "tile": [lambda xp, h: xp.tile(h, (1, 2))],
    "repeat": [lambda xp, h: xp.repeat(h, 2, 1), lambda xp, h: h.repeat_interleave(2, 1)],
    "split": [
        lambda xp, h: xp.multiply(*xp.split(h, 2, 1)),
        lambda xp, h: xp.multiply(*h.chunk(2, 1)),
    ],
    "pad": [
        lambda xp, h: xp.pad(h, ((0, 0), (2, 1)), "reflect"),
        lambda xp, h: xp.nn.functional.pad(h, (2, 1), "reflect"),
    ],
    "sort": [lambda xp, h: xp.sort(h)[:, :2], lambda xp, h: h.sort().values[:, :2]],
}


def laplacian_loss(xp, grad, features, x, w):
    u = xp.sin(features(xp, xp.tanh(x @ w))).sum()
    (du,) = grad(u, x, create_graph=True)
    laplacian = sum(grad(du[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2))
    return grad((laplacian**2).mean(), w)[0]


@pytest.mark.parametrize("name", ON_FEATURES)
def test_work_on_features_stays_in_one_region_in_taylor_mode(name, rng):
    arrays = rng.uniform(-1, 1, (301, 2)), rng.uniform(-1, 1, (2, 6))
    ours, theirs = ON_FEATURES[name][0], ON_FEATURES[name][-1]
    f = gd.jit(lambda x, w: laplacian_loss(gd, gd.grad, ours, x, w), strict=True)
    args = [gd.to_tensor(a, stop_gradient=False) for a in arrays]
    leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    expected = laplacian_loss(torch, torch.autograd.grad, theirs, *leaves)
    np.testing.assert_allclose(f(*args).numpy(), expected.numpy(), rtol=1e-10, atol=1e-12)
    report = f.explain(*args)
    assert "Taylor mode, order 2" in report
    assert report.count("rows, in tiles") == 1


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x[[2, 0, 0, 1]],
        lambda x: gd.sort(x, axis=0),
        lambda x: gd.roll(x, 1, axis=0),
        lambda x: gd.index_add(x, 0, [1, 1, 0, 3], x),
        lambda x: gd.take_along_axis(x, gd.argsort(-x, axis=0), axis=0),
    ],
)
def test_indexing_along_rows_is_not_taken_for_row_wise(mix, rng):
    def f(points):
        x = gd.to_tensor(points, stop_gradient=False)
        (du,) = gd.grad(gd.sin(mix(x) * x).sum(axis=1), x, create_graph=True)
        return gd.grad(du[:, 0], x)[0][:, 0]

    points = rng.normal(size=(4, 4))
    np.testing.assert_allclose(gd.jit(f)(points).numpy(), f(points).numpy(), atol=1e-13)
