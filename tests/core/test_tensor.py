import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradatim as gd

X = np.array([[0.5, -1.25, 2.0], [1.5, 3.0, -0.75]])


def leaf(data):
    return gd.to_tensor(data, stop_gradient=False)


@pytest.fixture
def single_precision():
    gd.set_default_dtype("float32")
    yield
    gd.set_default_dtype("float64")


@pytest.mark.parametrize("make", [gd.to_tensor, gd.asarray, lambda a: gd.reshape(a, (2, 3))])
def test_a_tensor_shares_no_memory_with_the_user(make):
    array = X.copy()
    tensor = make(array)
    array[0] = 9
    tensor.numpy()[1] = 9
    np.asarray(tensor)[1] = 9
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(tensor, copy=False)[1] = 9
    assert_array_equal(tensor, X)


def test_an_array_that_changes_later_leaves_the_gradient_alone():
    array, x = X.copy(), leaf(X)
    y = x * array
    array[:] = 0
    assert_array_equal(gd.grad(y, x)[0], X)


def test_to_tensor_cuts_history_and_asarray_keeps_it(mode):
    def f(x):
        x = leaf(x)
        h = 2 * x
        new = leaf(h.detach())
        assert new.is_leaf and not h.is_leaf and gd.to_tensor(h).stop_gradient
        assert gd.asarray(h) is h
        kept = gd.asarray(h, copy=True) + gd.asarray(h, dtype="float32") + gd.asarray([h, h])
        return gd.grad(kept + new, [x, new])

    for_x, for_new = mode(f)(X)
    assert_allclose(for_x, 12)
    assert_allclose(for_new, 2)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, "float64"),
        ([[1, 2.5]], "float64"),
        ([], "float64"),
        (2, "int64"),
        ([True], "bool"),
        (np.float32(1), "float32"),
        (np.ones(2, "float32"), "float32"),
        ([np.ones(2, "float32")], "float32"),
        (np.ones(2, "uint8"), "uint8"),
        (np.ones(2, ">f4"), "float32"),
    ],
)
def test_data_keeps_its_dtype(data, dtype):
    assert_array_equal(gd.to_tensor(data).numpy(), np.array(data, dtype), strict=True)
    assert gd.to_tensor(data, "float32").dtype == gd.float32


def test_the_default_dtype_is_for_python_floats_layers_and_random_numbers(single_precision):
    made = [
        gd.to_tensor([1.5]),
        gd.zeros(2),
        gd.linspace(0, 1, 3),
        gd.arange(3) / 2,
        gd.sin(gd.arange(3)),
        gd.mean(gd.arange(3)),
        gd.add(1.0, 2),
        gd.random.normal(0, 1, 2),
        gd.nn.Linear(1, 1).weight,
    ]
    assert {tensor.dtype for tensor in made} == {gd.float32}
    assert gd.to_tensor(X).dtype == gd.float64
    gd.set_default_dtype(gd.float64)
    assert gd.sin(gd.arange(3)).dtype == gd.mean(gd.arange(3)).dtype == gd.float64


@pytest.mark.parametrize(
    ("dtype", "other", "result"),
    [
        ("float32", 2.5, "float32"),
        ("float32", 2, "float32"),
        ("float32", np.float64(2), "float64"),
        ("float32", X, "float64"),
        ("int32", 2, "int32"),
        ("int32", 2.5, "float64"),
        ("bool", 2, "int64"),
    ],
)
def test_a_scalar_never_widens_a_tensor_of_its_own_kind(mode, dtype, other, result):
    array = X.astype(dtype)
    for product in mode(lambda x: (x * other, other * x))(array):
        assert_array_equal(product.numpy(), (array * other).astype(result), strict=True)


@pytest.mark.parametrize("data", ["text", None, [[1], [1, 2]], {"a": 1}, np.ones(2, "float16")])
def test_data_that_is_no_array_of_numbers_is_refused(data):
    with pytest.raises((TypeError, ValueError)):
        gd.to_tensor(data)


@pytest.mark.parametrize("data", ["1.5", None, [1.0, None]])
def test_a_dtype_does_not_make_numbers_of_what_is_none(data):
    with pytest.raises(TypeError, match="made of numbers"):
        gd.to_tensor(data, "float64")


def test_a_python_number_that_the_dtype_cannot_hold_is_refused():
    with pytest.raises(OverflowError):
        gd.to_tensor([300], "int8")
    with pytest.raises(ValueError, match="NaN"):
        gd.to_tensor(float("nan"), "int64")


def test_only_floating_point_tensors_have_gradients():
    with pytest.raises(TypeError, match=r"int64.*astype"):
        leaf([1, 2])
    with pytest.raises(TypeError, match="bool"):
        gd.to_tensor(True).requires_grad = True


def test_attributes_describe_the_tensor():
    x = gd.to_tensor(X)
    assert (x.shape, x.ndim, x.size, len(x), x.T.shape) == ((2, 3), 2, 6, 2, (3, 2))
    assert x.stop_gradient and not x.requires_grad and x.is_leaf and x.grad is None
    x.requires_grad = True
    assert not x.stop_gradient and x.is_leaf and not (x * 2).is_leaf
    assert x.detach().stop_gradient
    assert [row.tolist() for row in x] == X.tolist()
    assert (x[0, 0].item(), float(x[0, 1]), int(x[0, 2]), f"{x[1, 0]:.2f}") == (
        0.5,
        -1.25,
        2,
        "1.50",
    )
    assert "1.25" in repr(x)
    for use in (gd.Tensor.item, bool, float):
        with pytest.raises(ValueError, match=r"one entry.*\[2, 3\]"):
            use(x)


def test_tensors_hash_by_identity():
    a, b = gd.to_tensor(X), gd.to_tensor(X)
    names = {a: "a", b: "b"}
    a += 1
    assert (names[a], names[b]) == ("a", "b")
    assert a != None  # noqa: E711


def test_membership_is_by_value_as_in_numpy():
    assert 3.0 in gd.to_tensor(X)
    assert 4.0 not in gd.to_tensor(X)


def test_grad_can_be_set_to_a_tensor_like_its_owner():
    x = leaf(X)
    x.grad = X
    (2 * x).backward()
    assert_array_equal(x.grad, X + 2)
    with pytest.raises(ValueError, match=r"float64\[2, 3\].*float64\[3\]"):
        x.grad = X[0]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_a_leaf_of_its_own(clone):
    x = leaf(X)
    twin = clone(x)
    (twin * twin).backward()
    assert x.grad is None
    assert_array_equal(twin.grad, 2 * X)


@pytest.mark.parametrize(
    "call", [lambda x: x.sum(dim=0), lambda x: gd.concat([x], dim=0), lambda x: x.squeeze(dim=0)]
)
def test_dim_raises_and_names_axis(call):
    with pytest.raises(TypeError, match="axis"):
        call(gd.to_tensor(X))


def test_a_tensor_that_outlives_its_trace_raises():
    def function(x):
        raise KeyError(x * 2)

    with pytest.raises(KeyError) as caught:
        gd.jit(function, backend="numpy")(X)
    leaked = caught.value.args
    for use in (gd.sin, gd.sum, gd.Tensor.numpy, lambda x: x * x, lambda x: gd.stack([x, x])):
        with pytest.raises(RuntimeError, match=r"test_tensor\.py.*outside that trace"):
            use(leaked[0])


NUMPY_CALLS = [
    (np.sin, np.cos(X)),
    (np.sum, np.ones_like(X)),
    (lambda x: np.mean(x, axis=0, keepdims=True), np.full_like(X, 0.5)),
    (lambda x: X * x, X),
    (lambda x: np.float64(2) - x, -np.ones_like(X)),
    (lambda x: np.ones(2) @ x, np.ones_like(X)),
    (lambda x: np.abs(x), np.sign(X)),
    (lambda x: np.power(x, 2), 2 * X),
    (lambda x: np.where(X > 0, x, 0), 1.0 * (X > 0)),
    (lambda x: np.concatenate([x, X, x], axis=1), np.full_like(X, 2)),
    (lambda x: np.transpose(np.reshape(x, (3, 2))), np.ones_like(X)),
]


@pytest.mark.parametrize(("call", "gradient"), NUMPY_CALLS)
def test_numpy_functions_give_tensors_and_keep_the_gradient(mode, call, gradient):
    def f(x):
        x = leaf(x)
        y = call(x)
        return y.detach(), gd.grad(y, x)[0]

    value, found = mode(f)(X)
    assert_allclose(value.numpy(), call(X), strict=True)
    assert_allclose(found, gradient)


def _add_into_an_array(x):
    array = np.zeros(x.shape)
    array += x


def _assign_into_an_array(x):
    np.zeros(x.shape)[...] = x


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        np.array,
        np.nanmedian,
        lambda x: np.array([x, x]),
        _add_into_an_array,
        _assign_into_an_array,
    ],
)
def test_numpy_never_drops_a_gradient_silently(use):
    use(gd.to_tensor(X))
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        use(leaf(X))
    with pytest.raises(TypeError, match="traced"):
        gd.jit(use, backend="numpy")(X)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.sin(X, out=x),
        lambda x: np.copyto(x, 1),
        lambda x: np.add.at(x, 0, 1),
        lambda x: np.sum(X[None], 0, out=x),
    ],
)
def test_numpy_cannot_write_to_a_tensor(write):
    with pytest.raises(TypeError, match="write"):
        write(gd.to_tensor(X))


def test_a_trace_may_branch_on_what_constants_alone_give(mode):
    def f(x):
        _, rest = divmod(gd.arange(4).sum(), 4)
        return x * int(rest) if rest > 1 else x

    assert_allclose(mode(f)(X), 2 * X)


def test_a_size_that_is_not_fed_yet_is_no_constant():
    with gd.static.program_guard(gd.static.Program()):
        rows = gd.static.data("x", [None]).shape[0]
        for value in (gd.asarray(rows), gd.ones(rows).sum()):
            with pytest.raises(TypeError, match="traced"):
                value.item()
