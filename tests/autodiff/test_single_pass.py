"""Losses that aren't a plain mean: right against eager mode, and in one pass where they can be."""

import re

import numpy as np
import pytest

import gradatim as gd

ONE_PASS = {
    "log": lambda u, r: gd.log(gd.mean(r * r)),
    "root of two means": lambda u, r: gd.sqrt(gd.mean(r * r) + gd.mean(u * u)),
    "log of a root": lambda u, r: 3 * gd.log(gd.sqrt(gd.sum(r * r))),
    "ranges": lambda u, r: gd.mean(r[20:] ** 2) + gd.mean((u[:10] - u[10:20]) ** 2),
    "roots of ranges": lambda u, r: gd.sqrt(gd.mean(r[20:] ** 2)) + gd.log(gd.mean(u[:20] ** 2)),
    "single rows": lambda u, r: gd.mean(r[2:] ** 2) + gd.sum(u[0] * r[1]),
    "strides": lambda u, r: gd.mean(r[::2] ** 2) + gd.mean(u[::-2] ** 2),
}
TWO_PASSES = {
    "quotient": lambda u, r: gd.mean(u * r) / gd.mean(u * u),
    "variance": lambda u, r: gd.var(r * u),
    "neighbours": lambda u, r: gd.mean((r[1:] - r[:-1]) ** 2),
    "centred range": lambda u, r: gd.mean((r - gd.mean(r))[5:] ** 2),
    "nothing selected": lambda u, r: gd.sqrt(gd.mean(gd.where(r > 1e9, r * r, 0))),
    "branch not taken": lambda u, r: gd.where(u[0, 0] > 1e9, gd.sqrt(-gd.mean(r * r)), 1),
}


@pytest.mark.parametrize("name", ONE_PASS | TWO_PASSES)
def test_the_gradient_matches_eager_mode(name, rng):
    net = gd.nn.MLP([2, 7, 7, 1])

    def step(points):
        x = gd.to_tensor(points, stop_gradient=False)
        u = net(x)
        (du,) = gd.grad(u, x, create_graph=True)
        residual = gd.grad(du[:, :1], x, create_graph=True)[0][:, :1] + u * du[:, 1:]
        loss = (ONE_PASS | TWO_PASSES)[name](u, residual)
        return gd.concat([loss, *gd.grad(loss, net.parameters())], axis=None).detach()

    points, compiled = rng.normal(size=(150, 2)), gd.jit(step, strict=True)
    with np.errstate(all="ignore"):
        want = step(points).numpy()
    assert np.isfinite(want).all()
    np.testing.assert_allclose(compiled(points), want, rtol=1e-10, atol=1e-14)
    if name in ONE_PASS:
        regions = re.findall(r"on (\d+) rows", compiled.explain(points))
        assert sum(rows for rows in map(int, regions) if rows >= 70) <= 150


def test_an_infinite_factor_leaves_other_entries_alone():
    def gradient(x, w):
        w = gd.to_tensor(w, stop_gradient=False)
        return gd.grad(gd.sqrt(gd.sum((x @ w[:2]) ** 2)) + w[2], w)[0]

    assert gd.jit(gradient)(np.ones((40, 2)), np.zeros(3))[2].item() == 1
