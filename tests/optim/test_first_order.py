import numpy as np
import pytest

import gradatim as gd

START, CURVATURE = np.array([1.0, -2.0, 0.5]), np.array([1.0, 30.0, 0.1])


def adam_path(rates, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
    """Algorithm 1 of Kingma and Ba, on the quadratic."""
    x, m, v, largest = START, 0, 0, 0
    for t, rate in enumerate(rates, 1):
        g = CURVATURE * x + weight_decay * x
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        largest = np.maximum(largest, v) if amsgrad else v
        x = x - rate * m / (1 - betas[0] ** t) / (np.sqrt(largest / (1 - betas[1] ** t)) + eps)
    return x


def sgd_path(rates, momentum=0.0, dampening=0.0, nesterov=False):
    x, velocity = START, None
    for rate in rates:
        g = CURVATURE * x
        velocity = g if velocity is None else momentum * velocity + (1 - dampening) * g
        x = x - rate * (g + momentum * velocity if nesterov else velocity)
    return x


@pytest.mark.parametrize("by_backward", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "path", "options"),
    [
        (gd.optim.Adam, adam_path, {}),
        (gd.optim.Adam, adam_path, {"betas": (0.5, 0.6), "weight_decay": 0.1, "amsgrad": True}),
        (gd.optim.SGD, sgd_path, {"momentum": 0.8, "dampening": 0.1}),
        (gd.optim.SGD, sgd_path, {"momentum": 0.8, "nesterov": True}),
    ],
)
def test_follows_the_published_algorithm(optimizer, path, options, by_backward, mode):
    x, unused = gd.nn.Parameter(START), gd.nn.Parameter(1.0)
    optimizer = optimizer([x, unused], **options)

    @mode
    def step():
        loss = gd.sum(0.5 * CURVATURE * x * x)
        if by_backward:
            optimizer.clear_grad()
            loss.backward()
            optimizer.step()
        else:
            optimizer.minimize(loss)

    rates = 0.03 * 0.9 ** np.arange(20)
    for optimizer.lr in rates:
        step()
    np.testing.assert_allclose(x.numpy(), path(rates, **options), rtol=1e-12)
    assert unused.item() == 1 and (x.grad is not None) == by_backward


def test_float32_parameters_stay_float32(mode):
    x = gd.nn.Parameter(START, "float32")
    optimizer = gd.optim.Adam([x], lr=0.1)
    mode(lambda: optimizer.minimize(gd.sum(x * x)))()
    assert x.dtype == "float32"
    np.testing.assert_allclose(x.numpy(), START - 0.1 * np.sign(START), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: gd.optim.Adam([]), ValueError, "no parameters"),
        (lambda x: gd.optim.Adam([START]), TypeError, r"params\[0\]"),
        (lambda x: gd.optim.Adam([2 * x]), ValueError, "leaves"),
        (lambda x: gd.optim.Adam([x], lr=-1), ValueError, "lr"),
        (lambda x: gd.optim.Adam([x], betas=(1, 0.5)), ValueError, "betas"),
        (lambda x: gd.optim.Adam([x]).minimize(gd.sum(x.detach())), ValueError, "depends on none"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make(gd.nn.Parameter(START))
