import numpy as np
import pytest
import torch

import gradatim as gd

BACKENDS = ["numpy", "native"]


def random_key(rng, shape):
    """Return a key of every kind of item, which NumPy may well refuse."""
    items, axis, listed = [], 0, tuple(rng.integers(1, 4, rng.integers(3)))
    while axis < len(shape) and rng.random() < 0.9:
        size, kind = shape[axis], rng.integers(10)
        axis += kind < 7
        if kind == 0:
            items.append(int(rng.integers(-size, size + 1)))
        elif kind <= 2:
            ends = [None if rng.random() < 0.5 else int(rng.integers(-4, 5)) for _ in range(2)]
            items.append(slice(*ends, int(rng.choice([1, 1, 2, -1, -2]))))
        elif kind <= 5:
            own = [n if rng.random() < 0.8 else 1 for n in listed[rng.integers(2) :]]
            index = rng.integers(-size, size + (rng.random() < 0.05), own)
            items.append(index.tolist() if kind == 5 else index)
        elif kind == 6:
            sizes = shape[axis - 1 : axis + rng.integers(2)]
            items.append(rng.random(sizes) < 0.6)
            axis += len(sizes) - 1
        elif kind == 7:
            items.append(None if rng.random() < 0.8 else bool(rng.random() < 0.8))
        elif not any(item is ... for item in items):
            items.append(...)
            axis += rng.integers(2)
    return items[0] if len(items) == 1 else tuple(items)


def examples(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(rng.integers(1, 5, rng.integers(1, 5)).tolist())
        yield rng, rng.normal(size=shape), random_key(rng, shape)


def with_tensors(key):
    if isinstance(key, tuple):
        return tuple(map(with_tensors, key))
    return gd.asarray(key) if isinstance(key, np.ndarray) else key


def test_reads_and_their_gradients_match_numpy():
    for rng, array, key in examples(0, 500):
        x = gd.to_tensor(array, stop_gradient=False)
        try:
            expected = array[key]
        except IndexError:
            with pytest.raises(IndexError):
                x[key]
            continue
        result = x[with_tensors(key) if rng.random() < 0.5 else key]
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)
        seed, gradient = rng.normal(size=expected.shape), np.zeros_like(array)
        np.add.at(gradient, key, seed)
        np.testing.assert_allclose(gd.grad(result, x, seed)[0].numpy(), gradient, atol=1e-14)


def test_writes_and_their_gradients_match_numpy():
    for rng, array, key in examples(1, 500):
        try:
            shape = array[key].shape
        except IndexError:
            continue
        own = [n if rng.random() < 0.7 else 1 for n in shape[rng.integers(2) :]]
        entries = rng.normal(size=own)
        x, value = (gd.to_tensor(a, stop_gradient=False) for a in (array, entries))
        result = x * 1
        result[with_tensors(key) if rng.random() < 0.5 else key] = value
        # Writing each entry's number shows where every entry of the result came from.
        origin = np.arange(array.size).reshape(array.shape)
        origin[key] = array.size + np.arange(entries.size).reshape(own)
        both = np.concatenate([array.ravel(), entries.ravel()])
        np.testing.assert_array_equal(result.numpy(), both[origin])
        seed = rng.normal(size=array.shape)
        gradients = gd.grad(result, [x, value], seed, allow_unused=True)
        pairs = zip(gradients, (array, entries), strict=True)
        found = np.concatenate(
            [np.zeros(a.size) if g is None else g.numpy().ravel() for g, a in pairs]
        )
        np.testing.assert_allclose(found, np.bincount(origin.ravel(), seed.ravel(), both.size))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_reads_and_writes_match_numpy(backend):
    for _, array, key in examples(2, 25):

        def doubled(x, key=key):
            y = x * 1
            y[key] += x[key]
            return y

        try:
            expected = doubled(array)
        except IndexError:
            continue
        np.testing.assert_array_equal(gd.jit(doubled, backend=backend)(array).numpy(), expected)


def test_second_derivatives_match_pytorch():
    array, rows, columns = np.arange(12.0).reshape(3, 4) / 7, [0, 2, 0, 0], [1, 3, 1, 2]

    def f(x):
        y = x * x
        y[[2, 0], 1:3] = y[[2, 0], 1:3] * x[1, :2]
        y[y > 1.9] = x[0, 1]
        return (y[rows, columns] ** 3).sum()

    expected = torch.autograd.functional.hessian(f, torch.tensor(array)).numpy()
    np.testing.assert_allclose(gd.func.hessian(f)(array).numpy(), expected, atol=1e-13)


def last_wins(t):
    z = gd.zeros(2)
    z[[0, 0]] = [2 * t, 3 * t]
    return z[0] ** 2


@pytest.mark.parametrize("backend", [None, *BACKENDS])
@pytest.mark.parametrize("derivative", [gd.func.grad, gd.func.jacfwd, gd.func.derivative])
def test_the_last_write_wins_at_second_order(derivative, backend):
    f = derivative(derivative(last_wins))
    assert (gd.jit(f, backend=backend) if backend else f)(1.0).item() == 18


def test_an_overwritten_entry_lets_no_nan_into_the_gradient():
    def f(x):
        z = gd.sqrt(x)
        z[[0, 0]] = gd.log(x)
        return z.sum()

    np.testing.assert_allclose(gd.func.grad(f)(np.array([0.0, 4.0])).numpy(), [0, 0.5])


def test_a_tensor_with_no_axes_indexes_like_an_integer():
    x, i = gd.zeros((2, 2)), gd.asarray(1)
    row = x[i]
    i -= 1
    row[0] = 5
    x[i][1] = 7
    assert x.tolist() == [[0, 7], [5, 0]]
    assert x[i : i + 1].tolist() == [[0, 7]]


def test_what_an_index_array_takes_is_a_copy():
    x = gd.zeros(3)
    part = x[[0, 1]]
    part += 1
    assert x.tolist() == [0, 0, 0]


def write(x, i):
    y = x * 1
    y[:, i] = 0.0
    return y


USES = {
    "read": lambda x, i: x[:, i],
    "write": write,
    "two arrays": lambda x, i: x[[0, 0], i],
    "gradient": lambda x, i: gd.func.grad(lambda x: x[:, i].sum())(x),
    "take": lambda x, i: gd.take(x, i, axis=1),
    "take_along_axis": lambda x, i: gd.take_along_axis(x, i[None], axis=1),
    "index_add": lambda x, i: gd.index_add(x, 1, i, 1.0),
}


def as_program(f, backend):
    main = gd.static.Program()
    with gd.static.program_guard(main):
        y = f(gd.static.data("x", [None, 3], "float64"), gd.static.data("i", [2], "int64"))
    executor = gd.static.Executor(backend=backend)
    return lambda x, i: executor.run(main, {"x": x, "i": i}, [y])[0]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mode", ["eager", "numpy", "native", "static"])
def test_an_index_out_of_range_raises(use, mode):
    f, x = USES[use], np.ones((4, 3))
    if mode == "static":
        run = as_program(f, "native")
    else:
        run = gd.jit(f, backend=mode) if mode != "eager" else lambda *a: f(*map(gd.asarray, a))
    run(x, np.array([2, -3]))
    for bad in (3, -4, 2**62, -(2**63)):
        with pytest.raises(IndexError, match=f"{bad} is out of range"):
            run(x, np.array([0, bad]))


def test_indices_of_unknown_length_in_a_program():
    main = gd.static.Program()
    with gd.static.program_guard(main):
        x, i = gd.static.data("x", [None, 2], "float64"), gd.static.data("i", [None], "int64")
        y = x * 1
        y[i, 0] = x[i, 1] + gd.arange(i.shape[0])
    for index in ([2, 0, 2], []):
        array, index = np.arange(8.0).reshape(4, 2), np.array(index, np.int64)
        (result,) = gd.static.Executor().run(main, {"x": array, "i": index}, [y])
        array[index, 0] = array[index, 1] + np.arange(index.size)
        np.testing.assert_array_equal(result, array)


def test_captured_indices_and_masks_are_read_on_every_call():
    index, mask = np.array([0, 2, 1]), np.array([True, False, False])

    @gd.jit
    def f(x):
        y = x[index]
        y[mask] += 10
        return y

    assert f(np.arange(3.0)).tolist() == [10, 2, 1]
    index[:], mask[:] = [1, 1, 0], [False, True, True]
    assert f(np.arange(3.0)).tolist() == [1, 11, 10]


def test_a_mask_made_of_constants_works_under_jit():
    assert gd.jit(lambda x: x[gd.arange(4) > 1])(np.arange(4.0)).tolist() == [2, 3]


@pytest.mark.parametrize(
    "f", [lambda x: x[x > 0], lambda x: (x * 1).__setitem__(x > 0, x[:2]), gd.nonzero]
)
def test_a_shape_that_depends_on_traced_values_names_where(f):
    with pytest.raises(TypeError, match=r"gd\.where"):
        gd.jit(f)(np.ones(3))


@pytest.mark.parametrize(
    "key", [1.0, "a", [0.5], np.ones(2), [True], ([0, 1], [0, 1, 2]), (0, 0, [0]), [None]], ids=str
)
def test_bad_keys_raise_index_errors(key):
    with pytest.raises(IndexError):
        gd.zeros((2, 3))[key]
