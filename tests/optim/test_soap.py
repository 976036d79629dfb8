import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd


def reference(w, gradient, steps, lr=3e-3, b1=0.95, b2=0.95, eps=1e-8, decay=0.0, frequency=10):
    """Algorithms 3 and 4 of the paper, for one matrix."""
    m, v = np.zeros_like(w), np.zeros_like(w)
    left, right = (np.zeros((n, n)) for n in w.shape)
    q_left, q_right = (np.eye(n) for n in w.shape)
    for t in range(1, steps + 1):
        g = gradient(w)
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (q_left.T @ g @ q_right) ** 2
        n = q_left.T @ m @ q_right / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        w = w - lr * (q_left @ n @ q_right.T + decay * w)
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if t == 1:
            q_left, q_right = (np.linalg.eigh(x)[1][:, ::-1] for x in (left, right))
        elif t % frequency == 0:
            q_left, q_right = np.linalg.qr(left @ q_left)[0], np.linalg.qr(right @ q_right)[0]
    return w


@pytest.mark.parametrize("backend", [None, "native", "torch"])
@pytest.mark.parametrize("shape", [(4, 5), (5, 4)])
def test_the_steps_are_those_of_the_paper(backend, shape, rng):
    pytest.importorskip("torch" if backend == "torch" else "numpy")
    start, a, b = rng.normal(size=shape), rng.normal(size=(6, shape[0])), rng.normal(size=shape[1])
    expected = reference(
        start, lambda w: a.T @ np.sinh(a @ w - b), 25, 0.02, 0.9, decay=0.1, frequency=4
    )
    w = gd.nn.Parameter(start)
    soap = gd.optim.SOAP([w], 0.02, (0.9, 0.95), weight_decay=0.1, precondition_frequency=4)

    def step():
        return soap.minimize(gd.sum(gd.cosh(gd.matmul(a, w) - b)))

    step = gd.jit(step, backend) if backend else step
    for _ in range(25):
        step()
    assert_allclose(w.numpy(), expected, atol=1e-8)


def test_a_vector_gets_the_step_of_adamw_with_all_its_options():
    options = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.2, "maximize": True}
    options |= {"clip_norm": 0.5, "schedule": gd.optim.schedules.cosine(9)}
    x, y = gd.nn.Parameter([1.0, -2.0]), gd.nn.Parameter([1.0, -2.0])
    for parameter, kind in ((x, gd.optim.SOAP), (y, gd.optim.AdamW)):
        optimizer = kind([parameter], **options)
        for _ in range(6):
            optimizer.minimize(gd.sum(gd.sin(parameter)))
    assert_allclose(x.numpy(), y.numpy(), rtol=1e-14)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 2, 4), "float32"), ((3, 2), "complex128"), ((1, 5000), "float64")]
)
def test_any_parameter_reaches_its_minimum(shape, dtype, rng):
    w, target = gd.nn.Parameter(np.ones(shape), dtype), rng.normal(size=shape).astype(dtype) ** 2
    target = target * (1 - 2j) / 2 if w.dtype.kind == "c" else np.minimum(target, 2)
    soap = gd.optim.SOAP([w], 0.1, (0.8, 0.95), schedule=gd.optim.schedules.cosine(300))
    step = gd.jit(lambda: soap.minimize(gd.sum(abs(w - target) ** 2)))
    for _ in range(300):
        step()
    assert w.dtype == dtype and np.abs(w.numpy() - target).max() < 1e-3


@pytest.mark.parametrize("frequency", [0, 2.5])
def test_the_frequency_is_a_count(frequency):
    with pytest.raises(ValueError, match="precondition_frequency"):
        gd.optim.SOAP([gd.nn.Parameter(1.0)], precondition_frequency=frequency)
