"""Run a PyTorch program with and without gradatim.torch, and compare what it observes."""

import numpy as np
import torch

from gradatim.torch import accelerate


def observed(value):
    """Return `value` as plain data, at once, since the program may go on to change it."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.requires_grad, np.array(value.tolist()).reshape(value.shape)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [observed(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value


def observations(program):
    """Return what the generator `program` yields, how it ends, and the next random number."""
    torch.manual_seed(0)
    seen = []
    try:
        seen.extend(observed(value) for value in program())
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        seen.append((type(error), str(error)[:50]))
    return [*seen, torch.rand(()).item()]


def assert_same(ours, theirs, tolerance, place="seen"):
    if isinstance(theirs, list | tuple):
        assert isinstance(ours, list | tuple) and len(ours) == len(theirs), (place, ours, theirs)
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, tolerance, f"{place}[{index}]")
    elif isinstance(theirs, np.ndarray | float):
        assert np.shape(ours) == np.shape(theirs), place
        scale = np.max(np.abs(theirs), initial=1, where=np.isfinite(theirs))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, err_msg=place)
    else:
        assert ours == theirs, place


def compare(program, raises=False, tolerance=1e-10, **options):
    """Check that `program` observes the same under `accelerate(**options)`, and return the run."""
    theirs = observations(program)
    assert (type(theirs[-2]) is tuple and type(theirs[-2][0]) is type) == raises, theirs[-2]
    with accelerate(**options) as run:
        ours = observations(program)
    assert_same(ours, theirs, tolerance)
    return run


def network(*middle, inputs=2):
    layers = torch.nn.Linear(inputs, 6), torch.nn.Tanh(), *middle, torch.nn.Linear(6, 1)
    return torch.nn.Sequential(*layers).double()


def points(rows=9, columns=2):
    return torch.rand(rows, columns, dtype=torch.float64, requires_grad=True)


def grad(y, x, **options):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True, **options)[0]


def residual(net, x, viscosity=0.1):
    u = net(x)
    du = grad(u, x)
    return du[:, 1:] + u * du[:, :1] - viscosity * grad(du[:, :1], x)[:, :1]


def loss_of(net, x=None, viscosity=0.1):
    return (residual(net, points() if x is None else x, viscosity) ** 2).mean()


def grads(net):
    return [parameter.grad for parameter in net.parameters()]
