"""States that version 1 saved. The file must load for ever, so it is never written again."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradatim as gd

VERSION_1 = Path(__file__).with_name("states1.safetensors")
OPTIMIZERS = {
    "SGD": {"lr": 0.01, "momentum": 0.9},
    "Adam": {"lr": 0.1, "amsgrad": True, "clip_norm": 2.0},
    "AdamW": {"lr": 0.1},
    "LBFGS": {"history_size": 3},
    "SSBroyden": {},
}


def started(name):
    x = gd.nn.Parameter([1.0, -2.0, 0.5])
    return x, getattr(gd.optim, name)([x], **OPTIMIZERS[name])


def train(x, optimizer, steps):
    def loss():
        return gd.sum(gd.cosh(x * np.array([1.0, 0.7, 2.0]))) + x[0] * x[1] / 4

    if hasattr(optimizer, "run"):
        optimizer.run(loss, max_iter=steps)
    else:
        for _ in range(steps):
            optimizer.minimize(loss())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_goes_on_from_version_1(name):
    """The file has the parameter and the state after two steps."""
    whole, optimizer = started(name)
    train(whole, optimizer, 2)
    train(whole, optimizer, 2)
    x, optimizer = started(name)
    value, state = gd.load(VERSION_1)[name]
    with gd.no_grad():
        x.copy_(value)
    optimizer.load_state_dict(state)
    train(x, optimizer, 2)
    assert_allclose(x.numpy(), whole.numpy(), rtol=1e-9)


def test_random_numbers_go_on_from_version_1():
    """The file has the state after three numbers from the seed 7."""
    state = gd.load(VERSION_1)["random"]
    gd.random.set_state(state)
    assert gd.random.uniform(0, 1, 2).tolist() == np.random.default_rng(7).random(5)[3:].tolist()
    with pytest.raises(ValueError, match="newer"):
        gd.random.set_state(state | {"version": 2})
