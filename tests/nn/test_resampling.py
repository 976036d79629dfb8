"""Resizing, sampling and transposed convolutions, against PyTorch's values and gradients."""

import itertools

import numpy as np
import pytest
import torch

import gradatim as gd

F = gd.nn.functional


def check(name, arrays, **options):
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    ours = [gd.variable(x) for x in arrays]
    expected = getattr(torch.nn.functional, name)(*theirs, **options)
    found = getattr(F, name)(*ours, **options)
    seed = np.random.default_rng(0).normal(size=expected.shape)
    slopes = gd.grad(found, ours, seed, allow_unused=True)
    peers = torch.autograd.grad(expected, theirs, torch.tensor(seed))
    for got, wanted in zip([found, *slopes], [expected, *peers], strict=True):
        got = np.zeros(wanted.shape) if got is None else got.numpy()
        np.testing.assert_allclose(
            got, wanted.detach().numpy(), atol=1e-11, strict=True, err_msg=f"{options}"
        )


@pytest.mark.parametrize(
    ("mode", "axes"),
    [
        *itertools.product(["nearest", "nearest-exact", "area"], [1, 2, 3]),
        *[("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)],
    ],
)
def test_interpolate(mode, axes, rng):
    smooth = mode.endswith(("linear", "cubic"))
    for _ in range(6):
        x, options = rng.normal(size=(2, 1, *rng.integers(4, 12, axes))), {"mode": mode}
        if rng.integers(2):
            options["size"] = rng.integers(2, 16, axes).tolist()
        else:
            options["scale_factor"] = rng.choice([0.5, 0.7, 1, 1.3, 1.5, 2, 3], axes).tolist()
            options["recompute_scale_factor"] = bool(rng.integers(2))
        if smooth:
            options["align_corners"] = bool(rng.integers(2))
            options["antialias"] = axes == 2 and bool(rng.integers(2))
        check("interpolate", [x], **options)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "lengths"),
    [("bilinear", (3, 4)), ("bilinear", (2, 1, 3)), ("nearest", (4, 5)), ("bicubic", (5, 3))],
)
def test_grid_sample(mode, lengths, padding_mode, rng):
    x = rng.normal(size=(2, 3, *lengths))
    grid = rng.normal(0, 2, (2, *[4] * len(lengths), len(lengths)))
    grid[0, 0] = rng.choice([-1, 0, 1], grid.shape[2:])
    for align in (False, True):
        check("grid_sample", [x, grid], mode=mode, padding_mode=padding_mode, align_corners=align)


@pytest.mark.parametrize("axes", [1, 2])
def test_transposed_convolutions(axes, rng):
    for _ in range(6):
        groups, size = int(rng.integers(1, 3)), rng.integers(1, 4, axes)
        stride, dilation = rng.integers(1, 4, (2, axes))
        x = rng.normal(size=(*[2] * rng.integers(2), 2 * groups, *rng.integers(3, 6, axes)))
        arrays = [x, rng.normal(size=(2 * groups, 3, *size)), rng.normal(size=3 * groups)]
        options = {"stride": stride, "dilation": dilation, "padding": rng.integers(2, size=axes)}
        options["output_padding"] = rng.integers(np.maximum(stride, dilation))
        lists = {key: value.tolist() for key, value in options.items()}
        check(f"conv_transpose{axes}d", arrays, groups=groups, **lists)


def test_a_laplacian_through_a_sampled_field_is_that_of_its_polynomial(mode, rng):
    side = np.linspace(-1, 1, 9)
    table = (side[:, None] * side)[None, None]

    def run(points):
        x = gd.variable(points)
        u = F.grid_sample(table, x[None, None], align_corners=True).reshape(-1)
        return gd.calculus.laplacian(u * u, x)

    points = rng.uniform(-1, 1, (6, 2))
    np.testing.assert_allclose(mode(run)(points).numpy(), 2 * np.sum(points**2, axis=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.interpolate(x), "one of size and scale_factor"),
        (lambda x: F.interpolate(x, 3, mode="linear"), "1 more axes"),
        (lambda x: F.interpolate(x, scale_factor=0.1), "leave an entry"),
        (lambda x: F.interpolate(x, 3, align_corners=True), "align_corners is only"),
        (lambda x: F.grid_sample(x, x), "with a grid of"),
        (lambda x: F.conv_transpose2d(x, x, output_padding=1), "output_padding must be below"),
        (lambda x: F.conv_transpose2d(x, x, padding=3), "leaves nothing"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(gd.ones((1, 1, 3, 3)))
