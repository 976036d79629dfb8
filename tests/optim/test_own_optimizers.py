import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import gradatim as gd


class RMSprop(gd.optim.Optimizer):
    def __init__(self, params, lr=0.01, alpha=0.99, label="any value", **options):
        super().__init__(params, {"lr": lr, "alpha": alpha, "label": label}, **options)

    def initial_state(self, parameter, group):
        zero = gd.zeros_like(parameter)
        return {"square": zero, "last": zero}

    def update(self, value, gradient, state, rate, group):
        state["last"] = value.copy()
        state["square"] *= group["alpha"]
        state["square"] += (1 - group["alpha"]) * gradient**2
        value -= rate * gradient / (gd.sqrt(state["square"]) + 1e-8)
        return value


def test_it_follows_pytorchs_through_a_checkpoint(mode, tmp_path):
    start = [[1.0, -2.0], [0.5]]
    ours = [gd.nn.Parameter(x) for x in start]
    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in start]

    def groups(a, b):
        return [{"params": [a], "alpha": 0.5}, {"params": [b], "lr": 0.1}]

    def loss(a, b):
        return ((a * b - 1) ** 2).sum()

    peer, state = torch.optim.RMSprop(groups(*theirs)), None
    for _ in range(2):
        optimizer = RMSprop(groups(*ours))
        if state:
            optimizer.load_state_dict(gd.load(state))
        step = mode(lambda optimizer=optimizer: optimizer.minimize(loss(*ours)))
        for _ in range(3):
            before = ours[0].tolist()
            step(), peer.zero_grad(), loss(*theirs).backward(), peer.step()
        gd.save(optimizer.state_dict(), state := tmp_path / "state.safetensors")
    assert optimizer.state[ours[0]]["last"].tolist() == before
    for own, other in zip(ours, theirs, strict=True):
        assert_allclose(own.numpy(), other.detach(), rtol=1e-12)


def test_a_subclass_may_define_step_as_in_pytorch(mode):
    class Halving(gd.optim.Optimizer):
        @gd.no_grad
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter -= group["lr"] * parameter.grad

    w = gd.nn.Parameter(8.0)
    optimizer = Halving([w], {"lr": 0.25})
    step = mode(lambda: (optimizer.zero_grad(), (w * w).backward(), optimizer.step()))
    step(), step()
    assert w.item() == 2
    with pytest.raises(NotImplementedError, match="Halving must define update"):
        optimizer.minimize(w * w)
    with pytest.raises(TypeError, match="must define update, to be used with DataParallel"):
        gd.distributed.DataParallel(optimizer, rows=1)
    with pytest.raises(TypeError, match="with a schedule or clipping"):
        Halving([w], {"lr": 0.25}, clip_norm=1.0)
    optimizer.state[w] = {"last": w.grad}
    assert optimizer.state_dict()["state"][0]["last"].item() == 8


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda value, state: None, "its result must be float64.2., got NoneType"),
        (lambda value, state: value.sum(), "its result must be"),
        (lambda value, state: state.setdefault("new", value), "Make every entry in initial_state"),
    ],
)
def test_a_faulty_update_changes_nothing(update, message):
    class Faulty(gd.optim.Optimizer):
        def update(self, value, gradient, state, rate, group):
            value += 1
            return update(value, state)

    w = gd.nn.Parameter([1.0, 2.0])
    with pytest.raises(ValueError, match=message):
        Faulty([w], {"lr": 1}).minimize(w.sum())
    assert w.tolist() == [1, 2]


def test_two_optimisers_share_a_loss_at_the_values_that_made_it(mode):
    a, b = gd.nn.Parameter(2.0), gd.nn.Parameter(3.0)
    down, up = gd.optim.SGD([a], lr=0.125), gd.optim.SGD([b], lr=0.125, maximize=True)

    @mode
    def step():
        loss = a * a * gd.sin(b)
        down.minimize(loss, retain_graph=True)
        up.minimize(loss)

    x, y = 2, 3
    for _ in range(2):
        step()
        x, y = x - x * np.sin(y) / 4, y + x * x * np.cos(y) / 8
    assert_allclose([a.item(), b.item()], [x, y], rtol=1e-14)
