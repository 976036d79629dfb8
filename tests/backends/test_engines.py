"""The "jax" and "torch" backends, on the CPU."""

import copy
import functools
import pickle
import sys

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import gradatim as gd
from gradatim.backends.engine import Engine
from gradatim.distributed.host_call import on_host


@pytest.fixture(params=["jax", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def jit(backend):
    return functools.partial(gd.jit, backend=backend, device="cpu")


def _training(wrap):
    gd.seed(0)
    net = gd.nn.MLP([2, 5, 1])
    optimizer = gd.optim.Adam(net.parameters(), lr=0.01)

    @wrap
    def step(points):
        x = gd.to_tensor(points, stop_gradient=False)
        loss = gd.mean((gd.calculus.laplacian(net(x), x) - 1) ** 2)
        optimizer.minimize(loss)
        return loss

    return net, optimizer, step


def _trained(wrap):
    net, optimizer, step = _training(wrap)
    points, losses = np.random.default_rng(0).normal(size=(9, 2)), []
    for index in range(6):
        optimizer.lr *= 0.9
        if index == 3:
            with gd.no_grad():
                net.layers[0].weight[0] *= 2
        losses.append(step(points))
        # The step may still be running.
        points += 0.1
    return gd.tree.ravel([losses, net.parameters()])[0].numpy()


def test_training_equals_eager_training_in_float64(jit):
    assert_allclose(_trained(jit), _trained(lambda step: step), rtol=1e-11, atol=1e-14)
    assert not jax.config.jax_enable_x64


def test_state_stays_on_the_device_until_it_is_read(jit, backend, monkeypatch):
    net, _, step = _training(jit)
    points = gd.ones((4, 2))
    assert "Taylor mode" in step.explain(points)
    step(points)
    (kind,) = [kind for kind in Engine.__subclasses__() if kind.name == backend]
    copies = []

    def counting(name, method):
        return lambda *args: copies.append(name) or method(*args)

    for name in ("put", "get"):
        monkeypatch.setattr(kind, name, counting(name, getattr(kind, name)))
    losses = [step(points) for _ in range(3)]
    assert copies == []
    assert losses[2].item() == losses[2].item() < losses[0].item()
    net.layers[0].weight.numpy()
    step(points)
    assert copies == ["get"] * 3


def test_tensors_on_a_device_are_ordinary_tensors(jit):
    weight = gd.nn.Parameter([1.0, 2.0])
    jit(gd.no_grad(lambda: weight.copy_(2 * weight)))()
    assert isinstance(weight, gd.nn.Parameter)
    assert gd.jit(gd.sum, backend="numpy")(weight).item() == 6
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert (type(twin), twin.tolist()) == (gd.nn.Parameter, [2, 4])


def test_one_engine_reads_what_the_other_wrote():
    total = gd.zeros(2)
    for backend in ("jax", "torch", "native", "jax"):
        gd.jit(lambda x: total.copy_(2 * total + x), backend=backend)(1.0)
    assert total.tolist() == [15, 15]


def test_a_result_shares_nothing_with_an_argument(jit):
    array = np.arange(4.0)
    result = jit(lambda x: x[1:])(array)
    array[...] = 0
    assert result.tolist() == [1, 2, 3]


def test_eager_code_differentiates_through_it_and_grad_accumulates(jit):
    x = gd.to_tensor(0.5, stop_gradient=False)
    (slope,) = gd.grad(jit(gd.sin)(x), x, create_graph=True)
    assert_allclose(gd.grad(slope, x)[0].item(), -np.sin(0.5), rtol=1e-15)
    accumulate = jit(lambda: (x * x).backward())
    for _ in range(3):
        accumulate()
    assert x.grad.item() == 3


def test_an_index_out_of_range_raises_and_changes_nothing(jit):
    taken = gd.zeros(2)
    take = jit(lambda x, index: taken.copy_(x[index]))
    take(np.arange(3.0), np.array([-1, 1]))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        take(np.arange(3.0), np.array([0, 3]))
    assert taken.tolist() == [2, 1]


def test_a_matrix_that_fails_spoils_no_other(jit):
    stack = np.array([4 * np.eye(2), np.zeros((2, 2)), np.full((2, 2), np.inf)])
    for result, diagonal in zip(
        jit(lambda a: (gd.linalg.inv(a), gd.linalg.cholesky(a)))(stack), (0.25, 2), strict=True
    ):
        assert_allclose(result.numpy()[0], diagonal * np.eye(2))
        assert not np.isfinite(result.numpy()[1:, 0, 0]).any()


def test_a_call_of_python_runs_once_between_the_parts(jit):
    seen = []

    def exchange(array):
        seen.append(array.tolist())
        return array[::-1].copy()

    function = jit(lambda x: 10 * on_host(exchange, x + 1) + x)
    assert [function(np.array([k, 0.0])).tolist() for k in (1, 2)] == [[11, 20], [12, 30]]
    assert seen == [[2, 1], [3, 1]]


def test_the_engines_own_arrays_are_inputs():
    tensor, double = torch.ones(2), gd.jit(lambda x: 2 * x, backend="numpy")
    assert double(tensor).tolist() == double(jax.numpy.ones(2)).tolist() == [2, 2]
    assert double(tensor.add_(1)).tolist() == [4, 4]


def test_autocast_and_low_precision_products_are_ignored(rng):
    products, a = torch.backends.mkldnn.matmul, rng.normal(size=(64, 64)).astype("float32")
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu"):
            product = gd.jit(gd.matmul, backend="torch")(a, a)
        assert products.fp32_precision == "bf16"
    finally:
        products.fp32_precision = before
    assert_allclose(product.numpy(), a @ a, atol=1e-4)


def test_a_static_program_runs_there(backend):
    with gd.static.program_guard(gd.static.Program()) as program:
        y = gd.sum(gd.static.data("x", [None], "float64") ** 2)
    assert gd.static.Executor(backend).run(program, {"x": np.arange(3.0)}, [y]) == [5]


def test_an_operator_that_it_lacks_is_named(jit, backend):
    with pytest.raises(NotImplementedError, match=f"{backend} backend lacks .*bessel_j.*j0"):
        jit(gd.special.j0)(1.0)


def test_an_unknown_device_is_named(backend):
    with pytest.raises(ValueError, match="no device 'abacus'"):
        gd.jit(gd.sin, backend=backend, device="abacus")


def test_a_missing_extra_names_the_command(backend, monkeypatch):
    monkeypatch.setitem(sys.modules, backend, None)
    monkeypatch.delitem(sys.modules, f"gradatim.backends.{backend}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'gradatim\[{backend}\]'"):
        gd.jit(gd.sin, backend=backend)


@pytest.mark.parametrize("own", ["none", "bf16"])
def test_a_precision_that_was_inherited_still_is(own):
    products = torch.backends.mkldnn.matmul
    try:
        products.fp32_precision = own
        with torch.backends.flags(fp32_precision="bf16"):
            gd.jit(gd.sin, backend="torch")(1.0)
            assert torch.backends.fp32_precision == products.fp32_precision == "bf16"
        assert products.fp32_precision == own
    finally:
        products.fp32_precision = "none"
