"""Step for step with PyTorch, on a loss whose gradient is written out."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import gradatim as gd
from gradatim.optim import schedules

STARTS = [np.array([1.0, -2.0, 0.5]), np.array([[0.3, 4.0]])]
STEPS = 12


def loss_of(params):
    return sum((abs(p - 0.2) ** 2).sum() ** 2 for p in params)


def torch_path(name, options, group=(), scheduler=None, clip=None, starts=STARTS):
    params = [torch.tensor(start, requires_grad=True) for start in starts]
    groups = [{"params": params[:1]}, {"params": params[1:], **dict(group)}]
    optimizer = getattr(torch.optim, name)(groups, **options)
    scheduler = scheduler and scheduler(optimizer)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(params).backward()
        if clip:
            clip(params)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return np.concatenate([p.detach().numpy().ravel() for p in params])


def our_path(mode, name, options, group=(), clip=None, starts=STARTS):
    params = [gd.nn.Parameter(start) for start in starts]
    groups = [{"params": params[:1]}, {"params": params[1:], **dict(group)}]
    optimizer = getattr(gd.optim, name)(groups, **options)

    @mode
    def step():
        if clip is None:
            return optimizer.minimize(loss_of(params))
        optimizer.zero_grad()
        loss_of(params).backward()
        clip(params)
        optimizer.step()

    for _ in range(STEPS):
        step()
    return np.concatenate([p.numpy().ravel() for p in params])


@pytest.mark.parametrize(
    ("name", "options", "group"),
    [
        ("SGD", {"weight_decay": 0.5}, {"lr": 1e-4, "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2}, {"nesterov": True, "dampening": 0}),
        ("Adam", {"lr": 0.1, "eps": 0.01}, {"weight_decay": 0.3, "maximize": True}),
        ("Adam", {"lr": 0.3, "amsgrad": True, "betas": (0.5, 0.6)}, {"amsgrad": False}),
        ("Adam", {"weight_decay": 0.2, "decoupled_weight_decay": True}, {}),
        ("AdamW", {"lr": 0.1}, {"weight_decay": 0.4, "lr": 0.02, "maximize": True}),
    ],
)
def test_every_argument_and_group(name, options, group, mode):
    expected = torch_path(name, options, group)
    np.testing.assert_allclose(our_path(mode, name, options, group), expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_complex_parameters(name, mode):
    starts = [STARTS[0] * (1 - 0.5j), STARTS[1]]
    expected = torch_path(name, {}, starts=starts)
    np.testing.assert_allclose(our_path(mode, name, {}, starts=starts), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (schedules.exponential(0.81, every=2), lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (schedules.staircase(0.5, 3), lambda o: lr_scheduler.StepLR(o, 3, 0.5)),
        (schedules.milestones(0.1, [2, 7]), lambda o: lr_scheduler.MultiStepLR(o, [2, 7], 0.1)),
        (schedules.linear(8, 0.25), lambda o: lr_scheduler.LinearLR(o, 1, 0.25, 8)),
        (schedules.cosine(STEPS), lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS)),
        (
            schedules.warmup(4, schedules.exponential(0.5)),
            lambda o: lr_scheduler.LambdaLR(o, lambda n: (n + 1) / 4 if n < 4 else 0.5 ** (n - 4)),
        ),
    ],
)
def test_schedules(schedule, scheduler):
    ours = our_path(gd.jit, "Adam", {"lr": 0.1, "schedule": schedule}, {"lr": 0.3})
    expected = torch_path("Adam", {"lr": 0.1}, {"lr": 0.3}, scheduler)
    np.testing.assert_allclose(ours, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("function", "arguments", "option"),
    [
        ("clip_grad_norm_", (100.0,), "clip_norm"),
        ("clip_grad_value_", (30.0,), "clip_value"),
        ("clip_grad_norm_", (100.0, 1), None),
        ("clip_grad_norm_", (100.0, np.inf), None),
    ],
)
def test_clipping(function, arguments, option, mode):
    theirs, ours = getattr(torch.nn.utils, function), getattr(gd.optim, function)
    expected = torch_path("SGD", {"lr": 3e-3}, clip=lambda params: theirs(params, *arguments))
    found = our_path(mode, "SGD", {"lr": 3e-3}, clip=lambda params: ours(params, *arguments))
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    if option:
        found = our_path(mode, "SGD", {"lr": 3e-3, option: arguments[0]})
        np.testing.assert_allclose(found, expected, rtol=1e-12)
