import numpy as np
import pytest
import torch

import gradatim as gd

nn = gd.nn


def images(nn, batch_norm):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, groups=2, padding_mode="circular"),
        batch_norm(4),
        nn.Mish(),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(4, 2, (1, 2), padding=(0, 1), bias=False, padding_mode="replicate"),
        nn.AvgPool2d(2, 1),
        nn.Flatten(2),
        nn.Conv1d(2, 2, 3, padding="same", padding_mode="reflect"),
        batch_norm(2, momentum=None, affine=False),
        nn.Flatten(),
        nn.Sequential(nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)),
        *[nn.ELU(0.5), nn.LeakyReLU(0.3), nn.SiLU(), nn.Softplus(2), nn.Tanh(), nn.Sigmoid()],
        *[nn.ReLU(), nn.Identity(), nn.Softmax(0), nn.LogSoftmax(1)],
    )


def test_a_model_from_pytorch_trains_and_evaluates_alike(mode, rng):
    torch.manual_seed(0)
    norms = iter([torch.nn.BatchNorm2d, torch.nn.BatchNorm1d])
    theirs = images(torch.nn, lambda *args, **kwargs: next(norms)(*args, **kwargs)).double()
    ours = images(nn, nn.BatchNorm)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    run = mode(ours)
    for training in (True, True, False, True):
        x = rng.normal(size=(3, 2, 5, 4))
        ours.train(training)
        expected = theirs.train(training)(torch.tensor(x)).detach()
        np.testing.assert_allclose(run(x).numpy(), expected, rtol=1e-11)
    for name, value in ours.state_dict().items():
        np.testing.assert_allclose(value.numpy(), theirs.state_dict()[name], 1e-11, 1e-15)


def test_a_compiled_model_sees_its_mode_its_layers_and_a_loaded_state(mode):
    model, x = nn.Sequential(nn.Dropout(1.0), nn.Linear(1, 1)), np.ones((1, 1))
    run = mode(lambda x: model(x))
    assert run(x).item() == 0
    model.load_state_dict({"1.weight": [[2.0]], "1.bias": [3.0]})
    assert run(x).item() == 3
    model.eval()
    assert run(x).item() == 5
    model.append(gd.square)
    assert run(x).item() == 25
    assert len(model) == 3 and model[-1] is gd.square and "1.weight" in model[1:].state_dict()


def test_fourier_features_are_fixed_waves(mode, rng):
    gd.seed(0)
    layer, x = nn.FourierFeatures(2, 400, scale=3.0), rng.normal(size=(5, 2))
    frequencies = layer.state_dict()["frequencies"].numpy()
    waves = np.exp(2j * np.pi * x @ frequencies.T)
    np.testing.assert_allclose(mode(layer)(x).numpy(), np.c_[waves.imag, waves.real], atol=1e-12)
    assert frequencies.std() == pytest.approx(3, rel=0.1) and not layer.parameters()
    assert len(nn.FourierFeatures(2, 4, trainable=True).parameters()) == 1


def test_an_embedding_looks_up_its_rows():
    layer = nn.Embedding(3, 2, padding_idx=0, dtype="float32")
    assert layer([2, 0]).tolist() == [layer.weight[2].tolist(), [0, 0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda **dtype: nn.LayerNorm(2, elementwise_affine=False, **dtype),
        lambda **dtype: nn.BatchNorm(2, **dtype),
        lambda **dtype: nn.Conv1d(2, 1, 1, **dtype),
        lambda **dtype: nn.Conv2d(2, 1, 1, **dtype),
        lambda **dtype: nn.FourierFeatures(2, 2, **dtype),
    ],
)
def test_a_layer_keeps_its_dtype_and_refuses_another(make):
    layer = make(dtype="float32")
    assert layer(np.ones((2, 2, 2), "float32")).dtype == "float32"
    with pytest.raises(TypeError, match=rf"{type(layer).__name__}.*float64.*float32"):
        layer(np.ones((2, 2, 2)))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 2)),
        ("trunc_normal_", (1, 2, 0, 2.5)),
        ("trunc_normal_", (0, 1, 1, 3)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (2,)),
        ("sparse_", (0.3,)),
    ],
)
def test_a_random_initialiser_has_pytorchs_distribution(name, arguments):
    gd.seed(0)
    torch.manual_seed(0)
    shape = (100, 300) if name == "sparse_" else (100, 60, 5)
    weight = nn.Parameter(np.zeros(shape, "float32"))
    assert getattr(nn.init, name)(weight, *arguments) is weight and weight.is_leaf
    expected = getattr(torch.nn.init, name)(torch.empty(shape), *arguments).numpy()
    levels = [0.02, 0.2, 0.5, 0.8, 0.98]
    np.testing.assert_allclose(
        np.quantile(weight.numpy(), levels), np.quantile(expected, levels), atol=expected.std() / 10
    )


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("zeros_", (2,), ()),
        ("ones_", (2,), ()),
        ("eye_", (2, 3), ()),
        ("dirac_", (6, 2, 3, 2), (2,)),
    ],
)
def test_a_fixed_initialiser_has_pytorchs_values(name, shape, arguments):
    expected = getattr(torch.nn.init, name)(torch.empty(shape), *arguments)
    assert getattr(nn.init, name)(gd.full(shape, 7.0), *arguments).tolist() == expected.tolist()


def test_orthogonal_rows_are_orthonormal():
    weight = nn.init.orthogonal_(gd.zeros((3, 5))).numpy()
    np.testing.assert_allclose(weight @ weight.T, np.eye(3), atol=1e-14)
