import collections
import copy
import dataclasses
import pickle
import types

import numpy as np
import pytest

import gradatim as gd


class Nested(gd.nn.Module):
    def __init__(self):
        self.scale = gd.nn.Parameter(2.0)
        self.first = gd.nn.Linear(2, 3, bias=False)
        self.more = [self.first, {"a": (gd.nn.Linear(3, 1),)}, self]
        self.register_buffer("shift", np.ones(3))

    def forward(self, x):
        return self.scale * self.more[1]["a"][0](self.first(x) + self.shift)


def test_parameters_are_found_in_containers_and_a_shared_one_once():
    names = [name for name, _ in Nested().named_parameters()]
    assert names == ["scale", "first.weight", "more.1.a.0.weight", "more.1.a.0.bias"]


def test_a_state_makes_another_model_the_same(rng):
    source, target, x = Nested(), Nested(), rng.normal(size=(4, 2))
    source.shift.copy_(3.0)
    target.load_state_dict(source.state_dict())
    assert np.array_equal(target(x).numpy(), source(x).numpy())
    assert all(parameter.is_leaf and parameter.requires_grad for parameter in target.parameters())


def test_a_state_that_does_not_fit_names_the_keys_and_changes_nothing():
    model = Nested()
    state = model.state_dict() | {"scale": 5.0, "first.weight": np.ones((2, 2)), "extra": 1}
    del state["shift"]
    with pytest.raises(ValueError, match=r"shift is missing; extra is unknown; first.weight has"):
        model.load_state_dict(state)
    assert model.scale.item() == 2


def test_eval_reaches_inner_modules():
    model = Nested().eval()
    assert not model.first.training and model.train().first.training


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_of_a_model_is_independent(duplicate):
    model = gd.nn.MLP([2, 3, 1])
    twin, x = duplicate(model), np.ones((1, 2))
    assert twin(x).item() == model(x).item()
    twin(x).backward()
    assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in model.parameters())


def test_an_mlp_is_its_matrix_products(mode, rng):
    model, x = gd.nn.MLP([2, 5, 3], activation=gd.sin), rng.normal(size=(4, 6, 2))
    with gd.no_grad():
        for layer in model.layers:
            layer.bias.copy_(rng.normal(size=layer.bias.shape))
    w0, b0, w1, b1 = (parameter.numpy() for parameter in model.parameters())
    np.testing.assert_allclose(
        mode(model)(x).numpy(), np.sin(x @ w0.T + b0) @ w1.T + b1, atol=1e-14
    )


def test_weights_start_glorot_uniform_from_the_seed():
    gd.seed(3)
    weight = gd.nn.Linear(200, 100, dtype="float32").weight.numpy()
    gd.seed(3)
    assert np.array_equal(weight, gd.nn.Linear(200, 100, dtype="float32").weight.numpy())
    assert weight.shape == (100, 200) and weight.dtype == "float32"
    assert weight.var() == pytest.approx(2 / 300, rel=0.03)


def test_a_layer_made_while_tracing_has_real_parameters():
    made = []

    @gd.jit
    def lazy(x):
        made.append(gd.nn.Linear(2, 1))
        made.append(gd.nn.Parameter(3 * gd.ones(1)))
        return made[0](x) * made[1]

    result = lazy(np.ones((1, 2))).item()
    assert result == pytest.approx(3 * made[0].weight.numpy().sum())


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ones((4, 2), "f4"), TypeError, "float32.*float64"),
        (np.ones((4, 3)), ValueError, r"2 .*\(4, 3\)"),
    ],
)
def test_a_layer_refuses_an_input_that_does_not_fit(x, error, message):
    with pytest.raises(error, match=message):
        gd.nn.Linear(2, 3)(x)


def test_a_shared_parameter_loads_by_any_of_its_names():
    model = Nested()
    state = model.state_dict() | {"more.0.weight": np.ones((3, 2))}
    with pytest.raises(ValueError, match=r"first.weight is shared.*more.0.weight"):
        model.load_state_dict(state)
    del state["first.weight"]
    model.load_state_dict(state)
    assert model.first.weight.numpy().sum() == 6


def test_a_part_of_a_state_loads_unless_strict():
    model = Nested()
    with pytest.raises(ValueError, match="shift is no array of float64"):
        model.load_state_dict({"scale": 5.0, "shift": "text"}, strict=False)
    assert model.scale.item() == 2
    skipped = model.load_state_dict({"scale": 5.0, "extra": 1}, strict=False)
    assert model.scale.item() == 5 and skipped.unexpected_keys == ["extra"]
    assert skipped.missing_keys == [name for name in model.state_dict() if name != "scale"]


@pytest.mark.parametrize("state", [{}, {"module.scale": 5.0}, {"model": {"scale": 5.0}}])
def test_a_state_of_which_nothing_loads_is_refused(state):
    with pytest.raises(ValueError, match=r"nothing would be loaded; .* scale is missing"):
        Nested().load_state_dict(state, strict=False)


def test_parameters_are_found_in_records_and_behind_jit():
    @dataclasses.dataclass
    class Physics:
        viscosity: gd.nn.Parameter

    model = gd.nn.Module()
    model.physics = Physics(gd.nn.Parameter(1.0))
    model.more = types.SimpleNamespace(queue=collections.deque([gd.nn.Parameter(2.0)]))
    model.net = gd.jit(gd.nn.Linear(1, 1))
    assert [*model.state_dict()] == ["physics.viscosity", "more.queue.0", "net.weight", "net.bias"]
    model.bag = {gd.nn.Parameter(3.0)}
    with pytest.raises(TypeError, match="bag is a set"):
        model.parameters()


def test_a_plain_value_cannot_take_a_parameters_place(mode):
    layer = gd.nn.Linear(2, 1)
    for value in (np.ones(1), layer.bias - 1):
        with pytest.raises(TypeError, match="neither trained nor saved"):
            layer.bias = value

    @gd.no_grad()
    def step():
        layer.bias -= 1

    mode(step)()
    assert layer.state_dict()["bias"].tolist() == [-1]
    layer.bias = None
    assert len(layer.parameters()) == 1


def test_modules_and_buffers_are_listed_and_printed_by_name():
    model = Nested()
    assert [name for name, _ in model.named_modules()] == ["", "first", "more.1.a.0"]
    assert dict(model.named_buffers()) == {"shift": model.shift}
    assert "first: Linear\n  first.weight: float64[3, 2]" in repr(model)


def test_to_converts_the_very_tensors_and_compiled_calls_follow():
    model = gd.nn.Sequential(gd.nn.Linear(2, 2), gd.nn.BatchNorm(2)).eval()
    model.phase = gd.nn.Parameter(1j)
    model.register_buffer("count", 3)
    weight, bias = model[0].weight, model[0].bias
    row, bias.stop_gradient = weight[0], True
    compiled, x = gd.jit(lambda x: model(x.astype(weight.dtype))), np.ones((3, 2))
    expected = compiled(x)
    expected.sum().backward()

    assert model.to("float32") is model and model[0].weight is weight
    assert {x.dtype.name for x in model.state_dict().values()} == {"float32", "complex64", "int64"}
    assert weight.grad.dtype == np.float32 and bias.stop_gradient
    assert (2 * row).tolist() == (2 * weight[0]).tolist()
    y = compiled(x)
    np.testing.assert_allclose(y.numpy(), expected.numpy().astype("f"), rtol=1e-5, strict=True)
    y.sum().backward()
    np.testing.assert_allclose(weight.grad.numpy(), np.full((2, 2), 6, "f"), 1e-4, strict=True)
    with pytest.raises(TypeError, match="For a device"):
        model.to("cuda")
