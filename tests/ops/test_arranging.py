"""What the table of operators doesn't try: unknown sizes, edges, views and bad input."""

import numpy as np
import pytest

import gradatim as gd

ALONG_ROWS = [
    "xp.flip(x, axis=0)",
    "xp.roll(x, 5, axis=0)",
    "xp.tile(x, (2, 1))",
    "xp.repeat(x, 2, axis=0)",
    *[f"xp.pad(x, 2, mode='{mode}')" for mode in ("constant", "edge", "reflect", "wrap")],
    "xp.tril(x, k=-1)",
    "xp.diag(x[:, 0])",
    "xp.eye(x.shape[0], k=1) @ x",
    "xp.arange(1, x.shape[0])",
    "xp.linspace(0, 1, x.shape[0])",
    "xp.argmax(x, axis=0)",
    "xp.sort(x, axis=0, descending=True) if xp is gd else -np.sort(-x, axis=0)",
    "xp.interp(x[:, 1], xp.sort(x[:, 0]), x[:, 1])",
    "xp.isin(x[:, 0], x)",
    "xp.meshgrid(x[:, 0], x[0])[1]",
    "xp.split(x, [1])[1]",
    "x[[0, -1, 1]]",
    "x[xp.arange(x.shape[0]), xp.argmin(x, axis=1)]",
]


@pytest.mark.parametrize("source", ALONG_ROWS)
def test_rows_that_are_not_known_until_they_are_fed(source, rng):
    main = gd.static.Program()
    with gd.static.program_guard(main):
        y = eval(source, {"xp": gd, "gd": gd, "x": gd.static.data("x", [None, 2], "float64")})
    for rows in (3, 7):
        x = rng.normal(size=(rows, 2))
        (result,) = gd.static.Executor(backend="numpy").run(main, {"x": x}, [y])
        expected = eval(source, {"xp": np, "np": np, "gd": gd, "x": x})
        np.testing.assert_allclose(result, expected, atol=1e-14, strict=True)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_of_any_width_matches_numpy(mode, rng):
    for _ in range(25):
        x, widths = rng.normal(size=rng.integers(1, 4, 2)), rng.integers(0, 9, (2, 2))
        np.testing.assert_array_equal(gd.pad(x, widths, mode).numpy(), np.pad(x, widths, mode))


@pytest.mark.parametrize("points", [[0.5], [0, 0, 1], [0, 1, 1], [0, 0.3, 0.3, 1]], ids=str)
def test_interp_is_exact_at_its_points_and_ends(points, rng):
    values, x = rng.normal(size=len(points)), np.array([-np.inf, *points, 2, np.inf])
    np.testing.assert_array_equal(
        gd.interp(x, points, values).numpy(), np.interp(x, points, values)
    )
    gradients = gd.func.grad(lambda *args: gd.interp(*args).sum(), (0, 1, 2))
    for gradient in gradients(x, np.array(points, float), values):
        assert np.isfinite(gradient.numpy()).all()


def test_interp_has_the_slope_of_the_inside_at_both_ends():
    slope = gd.func.grad(lambda x: gd.interp(x, [0.0, 1, 2], [0.0, 1, 4]).sum())
    assert slope(np.array([-1.0, 0, 1, 2, 3])).tolist() == [0, 1, 3, 3, 0]


def test_linspace_ends_exactly_at_a_traced_end():
    np.testing.assert_array_equal(
        gd.jit(lambda a, b: gd.linspace(a, b, 50))(0.1, 0.7).numpy()[[0, -1]], [0.1, 0.7]
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda xp, x: xp.flip(x, 1),
        lambda xp, x: xp.moveaxis(x, 0, 1),
        lambda xp, x: xp.split(x, 3, 1)[1],
        lambda xp, x: xp.unstack(x)[1],
        lambda xp, x: xp.ravel(x),
        lambda xp, x: xp.reshape(x, (6,), copy=True),
    ],
)
def test_a_write_reaches_the_base_where_it_does_in_numpy(view):
    x, expected = gd.zeros((2, 3)), np.zeros((2, 3))
    view(gd, x)[[0]], view(np, expected)[[0]] = 1, 1
    np.testing.assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_indices_and_tables_can_be_mapped(axes, backend, rng):
    def f(xp, x, index):
        y = x * 1
        y[index] = x[index[::-1]] * 2
        return xp.concat([y, xp.searchsorted(xp.sort(x), index / 4) * 1.0])

    x, index = rng.normal(size=(3, 5)), rng.integers(-5, 5, (3, 4))
    args = [a if axis == 0 else a[0] for a, axis in zip((x, index), axes, strict=True)]
    expected = [f(np, x[i * (axes[0] == 0)], index[i * (axes[1] == 0)]) for i in range(3)]
    mapped = gd.jit(gd.func.vmap(lambda *args: f(gd, *args), axes), backend=backend)
    np.testing.assert_array_equal(mapped(*args).numpy(), expected)


BAD = [
    "take(x, [3], axis=1)",
    "take(x, np.ones(1), axis=1)",
    "take(x, [0], axis=2)",
    "take_along_axis(x, np.zeros(2, int), axis=1)",
    "take_along_axis(x, np.zeros((3, 1), int), axis=1)",
    "take_along_axis(x, np.zeros((2, 1)), axis=1)",
    "argmax(x[:0], axis=0)",
    "sort(x, axis=2)",
    "searchsorted(x, 1)",
    "searchsorted(x[0], 1, side='up')",
    "nonzero(x[0, 0])",
    "split(x, 2, axis=1)",
    "array_split(x, 0)",
    "roll(x, (1, 2, 3), axis=(0, 1))",
    "tile(x, -1)",
    "repeat(x, [1, 2], axis=1)",
    "repeat(x, -1)",
    "pad(x, -1)",
    "pad(x, 1.5)",
    "pad(x, (1, 2, 3))",
    "pad(x, 1, mode='mirror')",
    "pad(x[:0], 1, mode='edge')",
    "moveaxis(x, (0, 1), 0)",
    "swapaxes(x, 0, 2)",
    "flip(x, axis=(0, 0))",
    "broadcast_shapes((2,), (3,))",
    "diag(x[None])",
    "interp(x, [0, 1], [0, 1, 2])",
    "interp(x, [], [])",
    "interp(x, [0, 1], [0, 1], period=0)",
    "meshgrid(x, indexing='yx')",
    "linspace(0, 1, -1)",
    "arange(0, 1, 0)",
    "zeros(-1)",
    "ones(2, device='gpu')",
    "eye(-1)",
    "hstack([x, x[0]])",
    "vstack([x, x.T])",
    "concatenate([x, x.T])",
    "column_stack([x, x[0]])",
    "triu_indices(2.5j)",
]


@pytest.mark.parametrize("call", BAD)
def test_bad_input_raises_what_numpy_does_and_names_the_operator(call):
    with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)) as theirs:
        eval(f"np.{call}", {"np": np, "x": np.ones((2, 3))})
    with pytest.raises(theirs.type, match=call.partition("(")[0]):
        eval(f"gd.{call}", {"gd": gd, "np": np, "x": gd.ones((2, 3))})


@pytest.mark.parametrize("name", ["squeeze", "flip", "unstack", "argmax", "sort", "concatenate"])
def test_dim_is_called_axis(name):
    with pytest.raises(TypeError, match="axis"):
        getattr(gd, name)(gd.ones((1, 2)), dim=0)


@pytest.mark.parametrize("descending", [False, True])
def test_sort_keeps_the_two_zeros_in_their_order(descending, mode, rng):
    x = rng.choice([0.0, -0.0, 1.0, -2.0], (3, 40))
    expected = np.array([sorted(row, reverse=descending) for row in x])
    found = mode(lambda x: gd.sort(x, descending=descending))(x).numpy()
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("name", "axis"), [("stack", -1), ("stack", 1), ("concat", None)])
def test_many_pieces_are_joined_in_order_and_each_has_its_gradient(name, axis):
    pieces = np.arange(300 * 6.0).reshape(300, 2, 3)
    xs = [gd.variable(piece) for piece in pieces]
    joined = getattr(gd, name)(xs, axis=axis)
    assert np.array_equal(joined.numpy(), getattr(np, name)(list(pieces), axis=axis))
    assert np.array_equal(gd.grad((joined**2).sum(), xs), 2 * pieces)
