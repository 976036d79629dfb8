import numpy as np
import pytest
import torch

import gradatim as gd

F = gd.nn.functional

ROW_WISE = {
    **{name: getattr(F, name) for name in ("relu", "elu", "gelu", "silu", "mish", "softplus")},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1]),
    "softmax": lambda x: F.softmax(x, -1),
    "log_softmax": lambda x: F.log_softmax(x, -1),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_laplacian_through_it_stays_in_taylor_mode_and_in_the_tiles(name, rng):
    gd.seed(0)
    net, points = gd.nn.MLP([2, 6, 1], activation=ROW_WISE[name]), rng.normal(size=(70, 2))

    def gradients(points):
        x = gd.to_tensor(points, stop_gradient=False)
        u = net(x)
        return gd.grad(gd.mean((gd.calculus.laplacian(u, x) - u) ** 2), net.parameters())

    compiled = gd.jit(gradients, strict=True)
    assert "Taylor mode, order 2" in compiled.explain(points)
    for got, expected in zip(compiled(points), gradients(points), strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-9, atol=1e-13)


def gradient(function, x):
    x = gd.to_tensor(x, stop_gradient=False)
    return gd.grad(function(F, x), x)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda f, x: f.relu(x),
        lambda f, x: f.leaky_relu(x, 0.2),
        lambda f, x: f.elu(x, 3.0),
        lambda f, x: f.l1_loss(x, 0 * x.detach()),
        lambda f, x: f.max_pool2d(x, 3, 1, 1),
    ],
)
def test_kinks_follow_pytorch(function, mode, rng):
    x = rng.integers(-1, 2, (1, 5, 5)).astype(float)
    leaf = torch.tensor(x, requires_grad=True)
    function(torch.nn.functional, leaf).sum().backward()
    np.testing.assert_allclose(mode(lambda x: gradient(function, x))(x).numpy(), leaf.grad)


def test_pooling_follows_pytorch_at_the_edges(rng):
    for _ in range(25):
        x = rng.integers(-2, 2, (2, *rng.integers(3, 7, 2))).astype(float)
        size, stride, ceil, count = rng.integers([2, 1, 0, 0], [4, 4, 2, 2]).tolist()
        window = (size, stride, int(rng.integers(2)))
        theirs, given = torch.nn.functional, torch.tensor(x)
        found = F.max_pool2d(x, *window, 1, bool(ceil), True)
        for a, b in zip(found, theirs.max_pool2d(given, *window, 1, bool(ceil), True), strict=True):
            np.testing.assert_array_equal(a.numpy(), b, strict=True)
        options = (*window, bool(ceil), bool(count))
        np.testing.assert_allclose(
            F.avg_pool2d(x, *options).numpy(), theirs.avg_pool2d(given, *options)
        )


def test_dropout_draws_anew_and_keeps_the_mean(mode):
    gd.seed(0)
    drop, x = mode(lambda x: F.dropout(x, 0.25)), np.ones(4000)
    first, second = drop(x).numpy(), drop(x).numpy()
    assert set(first) == {0, 4 / 3} and first.mean() == pytest.approx(1, abs=0.04)
    assert not np.array_equal(first, second)
    assert not gradient(lambda f, x: f.dropout(x, 1.0), x).numpy().any()


def test_a_setting_from_numpy_keeps_the_precision():
    x, rate = np.ones((2, 2), "float32"), np.float64(0.5)
    results = [f(x, rate) for f in (F.leaky_relu, F.elu, F.softplus, F.dropout)]
    assert all(y.dtype == "float32" for y in [*results, F.layer_norm(x, 2, eps=rate)])


def test_the_padding_row_gets_no_gradient():
    found = gradient(lambda f, table: f.embedding([0, 2, 2, 1, 1], table, -1), np.ones((3, 1)))
    assert found.tolist() == [[1], [2], [0]]


@pytest.mark.parametrize("index", [3, -1])
@pytest.mark.parametrize(
    "call", [lambda i, x: F.embedding(i, x), lambda i, x: F.cross_entropy(x, i)]
)
def test_a_class_out_of_range_raises(call, index, mode):
    with pytest.raises(IndexError, match=f"index {index} is"):
        mode(call)(np.array([0, index, 1]), np.ones((3, 3)))


def test_a_loss_warns_of_shapes_that_broadcast():
    with pytest.warns(UserWarning, match=r"mse_loss.*\(3, 1\).*\(3,\)"):
        F.mse_loss(np.ones((3, 1)), np.ones(3))


def ones(*shape):
    return gd.ones(shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.gelu(ones(2), "fast"), "gelu.*'fast'"),
        (lambda: F.linear(ones(2, 3), ones(3, 2)), r"linear.*\(2, 3\).*\(3, 2\)"),
        (lambda: F.layer_norm(ones(2, 3), 2), r"layer_norm.*\(2, 3\)"),
        (lambda: F.layer_norm(ones(2, 3), 3, ones(1)), r"layer_norm: weight.*\(1,\)"),
        (lambda: F.batch_norm(ones(1, 3), None, None, training=True), "more than one value"),
        (lambda: F.batch_norm(ones(2, 3), None, None), "running statistics"),
        (lambda: F.dropout(ones(2), 1.5), "dropout.*1.5"),
        (lambda: F.conv1d(ones(1, 3, 5), ones(2, 2, 2)), "conv1d.*2 channels"),
        (lambda: F.conv1d(ones(1, 1, 2), ones(1, 1, 3)), "conv1d.*doesn't fit"),
        (lambda: F.conv2d(ones(1, 4, 4), ones(1, 1, 2, 2), None, 2, "same"), "conv2d.*stride"),
        (lambda: F.conv2d(ones(1, 4, 4), ones(1, 1, 2, 2), stride=0), "conv2d: stride"),
        (lambda: F.max_pool2d(ones(4, 4), 2), r"max_pool2d.*\(4, 4\)"),
        (lambda: F.avg_pool2d(ones(1, 4, 4), 2, padding=2), "avg_pool2d.*half"),
        (lambda: F.mse_loss(ones(2), ones(2), reduction="max"), "mse_loss.*'max'"),
        (lambda: F.cross_entropy(ones(2, 3), ones(2)), "cross_entropy.*integer"),
        (lambda: F.scaled_dot_product_attention(ones(2, 3), ones(2, 2), ones(2, 2)), r"\(2, 3\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_dropout_draws_for_the_rows_that_are_fed():
    main = gd.static.Program()
    with gd.static.program_guard(main):
        y = F.dropout(gd.static.data("x", [None, 50], "float64"), 0.5)
    for rows in (2, 5):
        (found,) = gd.static.Executor().run(main, feed={"x": np.ones((rows, 50))}, fetch_list=[y])
        assert len(np.unique(found, axis=0)) == rows
        assert set(found.flat) == {0, 2}


def test_losses_and_directions_are_smooth_at_zero_and_in_the_tails(mode):
    def curvatures(x):
        functions = [
            lambda t: F.huber_loss(t, 0.0),
            lambda t: F.smooth_l1_loss(t, 0.0, beta=0.5),
            lambda t: F.normalize(t[None], dim=0, eps=2.0)[0] ** 2,
            lambda t: F.binary_cross_entropy_with_logits(t, gd.ones_like(t)),
        ]
        return gd.stack([gd.func.grad(gd.func.grad(f))(x) for f in functions])

    assert mode(curvatures)(np.array(0.0)).tolist() == [1, 2, 0.5, 0.25]
    assert mode(curvatures)(np.array(40.0))[3].item() == pytest.approx(np.exp(-40), 1e-12, 0)
    sure = F.binary_cross_entropy_with_logits(np.array([np.inf, -np.inf]), np.array([1.0, 0.0]))
    assert sure.item() == 0


@pytest.mark.parametrize("number", [-1, 3])
def test_one_hot_refuses_a_class_that_it_lacks(mode, number):
    with pytest.raises(IndexError):
        mode(lambda x: F.one_hot(x, 3))(np.array([0, number]))


@pytest.mark.parametrize(
    ("dtype", "spread", "eps"),
    [("float32", 1e20, 1e-5), ("float64", 1e200, 1e-5), ("float32", 1e-22, 0)],
)
def test_normalisation_holds_where_squares_are_out_of_range(mode, dtype, spread, eps):
    x = np.array([[1.0, 2.0, 6.0], [-3.0, 0.0, 1.0]])

    def both(x):
        by_batch = gd.nn.functional.batch_norm(x.T, None, None, training=True, eps=eps)
        return gd.stack([gd.nn.functional.layer_norm(x, 3, eps=eps), by_batch.T])

    expected = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    found = mode(both)((x * spread).astype(dtype)).numpy()
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-5)
