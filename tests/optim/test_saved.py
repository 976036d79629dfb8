"""A state reaches the parameters that it was saved for, and the rate goes on as it was."""

import copy

import numpy as np
import pytest

import gradatim as gd
from gradatim.optim import schedules

KINDS = [gd.optim.Adam, gd.optim.LBFGS, gd.optim.SSBroyden]


def fresh():
    return {"a": gd.nn.Parameter([1.0, -2.0]), "b": gd.nn.Parameter([0.5, 3.0])}


def train(optimizer, params, steps=3):
    def loss():
        return gd.sum(gd.cosh(params["a"]) + 9 * params["b"] ** 4 + params["a"] * params["b"])

    if hasattr(optimizer, "run"):
        optimizer.run(loss, max_iter=steps)
    else:
        for _ in range(steps):
            optimizer.minimize(loss())
    return {name: parameter.tolist() for name, parameter in params.items()}


def resumed(first, second, model_first, path):
    """Return the parameters after six steps, without and with a change of optimiser after three."""
    params, others = fresh(), fresh()
    optimizer, other = first(params), second(others)
    gd.save([train(optimizer, params), optimizer.state_dict()], path)
    values, state = gd.load(path)
    if not model_first:
        other.load_state_dict(state)
    with gd.no_grad():
        for name, parameter in others.items():
            parameter.copy_(values[name])
    if model_first:
        other.load_state_dict(state)
    return train(optimizer, params), train(other, others)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("spelled", "model_first"),
    [
        (lambda pairs: pairs, False),
        (dict, True),
        (lambda pairs: [parameter for _, parameter in pairs], True),
        (lambda pairs: [("weight", parameter) for _, parameter in pairs], True),
    ],
)
def test_the_parameters_may_come_in_another_order(kind, spelled, model_first, tmp_path):
    whole, parts = resumed(
        lambda params: kind(spelled([*params.items()])),
        lambda params: kind(spelled([*params.items()][::-1])),
        model_first,
        tmp_path / "state",
    )
    assert whole == parts


def test_the_groups_may_come_in_another_order(tmp_path):
    def groups(params, **rates):
        return gd.optim.Adam([{"params": {k: params[k]}, "lr": lr} for k, lr in rates.items()])

    whole, parts = resumed(
        lambda params: groups(params, a=0.1, b=0.01),
        lambda params: groups(params, b=1, a=1),
        False,
        tmp_path / "state",
    )
    assert whole == parts


def test_a_parameter_in_another_group_is_refused():
    a, b, c = [(name, gd.nn.Parameter(0.0)) for name in "abc"]
    state = gd.optim.Adam([{"params": [a, b]}, {"params": [c]}]).state_dict()
    with pytest.raises(ValueError, match="group 0 has other parameters"):
        gd.optim.Adam([{"params": [a, c]}, {"params": [b]}]).load_state_dict(state)


@pytest.mark.parametrize("kind", KINDS)
def test_other_names_are_refused_unless_the_values_show_which_is_which(kind):
    params = fresh()
    train(optimizer := kind(params), params)
    with pytest.raises(ValueError, match="c is missing; b is unknown"):
        kind(zip("ac", fresh().values(), strict=True)).load_state_dict(optimizer.state_dict())
    twins = copy.deepcopy(params)
    other = kind({"c": twins["b"], "d": twins["a"]})
    other.load_state_dict(optimizer.state_dict())
    assert train(other, twins) == train(optimizer, params)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (schedules.exponential(0.1), None),
        (schedules.milestones(0.1, [50]), None),
        (schedules.cosine(4), schedules.cosine(40)),
        (None, schedules.cosine(2)),
    ],
)
def test_a_schedule_that_would_make_the_rate_jump_is_refused(first, second):
    params = fresh()
    train(optimizer := gd.optim.Adam(params, schedule=first), params)
    other = gd.optim.Adam(params, lr=0.5, schedule=second)
    with pytest.raises(ValueError, match=r"at step 3 .* the same schedule"):
        other.load_state_dict(optimizer.state_dict())
    assert other.scheduled_lr == 0.5
    other.schedule = first
    other.load_state_dict(optimizer.state_dict())
    assert other.scheduled_lr == optimizer.scheduled_lr


def test_a_set_of_parameters_is_refused():
    with pytest.raises(TypeError, match="no fixed order"):
        gd.optim.SGD({gd.nn.Parameter(np.ones(2))})
