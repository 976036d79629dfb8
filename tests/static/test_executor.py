import numpy as np
import pytest
from static_programs import assert_close, assert_every_spelling_gives, run, variable

import gradatim as gd
from gradatim.static import data, gradients

ON_ROWS = {
    "mean": lambda m, x, y: m.mean(x * y, axis=0),
    "the size as a scalar": lambda m, x, y: x / x.shape[0] + 0.5 * x.size - x.shape[0] ** -0.5,
    "the size as a tensor": lambda m, x, y: m.full((x.shape[0] + 1,), m.asarray(x.shape[0] * 2)),
    "the size in comparisons": lambda m, x, y: (
        m.where(x * 0 + 3 == x.shape[0], x, y) * (x.shape[0] < 9 * y)
    ),
    "where": lambda m, x, y: m.where(x > 0, y, x[:, :1]),
    "differences": lambda m, x, y: x[1:] - y[:-1],
    "ends": lambda m, x, y: x[0] * y[-1] + x[-2:] * y[:2],
    "reversed": lambda m, x, y: x[::-1] * y[:, ::-1],
    "joined rows": lambda m, x, y: m.concat([x, y])[2:] ** 2,
    "joined columns": lambda m, x, y: m.concat([x, y], axis=1)[:, 1:3],
    "stack": lambda m, x, y: m.stack([x, y], axis=1),
    "reshape": lambda m, x, y: m.concat([x, y]).reshape(2, -1).reshape(-1),
    "matmul over rows": lambda m, x, y: x.T @ y,
    "matmul between rows": lambda m, x, y: x @ y.T,
    "matmul in a batch": lambda m, x, y: x[:, :, None] @ y[:, None, :],
    "a fixed size": lambda m, x, y: x[:3] * np.arange(6.0).reshape(3, 2),
    "creation": lambda m, x, y: m.ones_like(x) + m.zeros((y.shape[0], 1)),
}


@pytest.mark.parametrize("name", ON_ROWS)
def test_operators_on_unknown_rows_match_numpy(program, name, rng):
    result = ON_ROWS[name](gd, data("x", [None, 2]), data("y", [None, 2]))
    for rows in (3, 8):
        x, y = rng.normal(size=(2, rows, 2))
        assert_every_spelling_gives(program, [result], [ON_ROWS[name](np, x, y)], x=x, y=y)


@pytest.mark.parametrize("name", [name for name in ON_ROWS if "tensor" not in name][:-1])
def test_gradients_on_unknown_rows_match_eager_mode(program, switch, name, rng):
    def second_derivative(x, y):
        (dx,) = gd.grad(gd.sin(ON_ROWS[name](gd, x, y)), x, create_graph=True)
        return gd.grad(dx * dx, x)

    found = second_derivative(variable("x", [None, 2]), data("y", [None, 2]))
    x, y = rng.normal(size=(2, 4, 2))
    with gd.core.context.eagerly():
        expected = second_derivative(gd.to_tensor(x, stop_gradient=False), gd.to_tensor(y))[
            0
        ].numpy()
    assert_every_spelling_gives(program, found, [expected], 1e-9, x=x, y=y)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_one_program_takes_any_row_count_and_compiles_once_for_each(program, backend, rng):
    x = variable("x", [None, 2])
    (dx,) = gradients(gd.sin(x), x)
    (ddx,) = gradients(dx[:, 0], x)
    total, executor, compiled = ddx.sum(), gd.static.Executor(backend), []
    compile = executor._compile
    executor._compile = lambda graph: compiled.append(graph) or compile(graph)
    for rows in (0, 1, 2, 70, 2, 70):
        points = rng.normal(size=(rows, 2))
        results = executor.run(program, {"x": points}, [dx, total])
        assert_close(results, [np.cos(points), -np.sin(points[:, 0]).sum()])
    assert len(compiled) == 4


@pytest.mark.parametrize("rows", [0, 1])
def test_rows_can_be_reversed_however_few(program, rows):
    y, x = data("x", [None, 2])[::-1], np.arange(2.0 * rows).reshape(rows, 2)
    assert_every_spelling_gives(program, [y], [x[::-1]], x=x)


def test_a_run_needs_only_the_feeds_of_its_fetches(program):
    x, y = data("x", [None]), data("y", [None])
    doubled, _ = 2 * x, x + y
    assert_close(run(program, [doubled, x], x=[1.0]), [[2], [1]])


def test_parameters_are_shared_and_results_are_not():
    w, scale = gd.nn.Parameter(np.ones(2)), np.array(3.0)
    with gd.static.program_guard(gd.static.Program()) as program:
        y = data("x", [2]) * w * scale
        with gd.no_grad():
            w.copy_(w + 1)
    scale[...] = 7
    executor = gd.static.Executor()
    for step in (1, 2):
        result, updated = executor.run(program, {"x": gd.ones(2)}, [y, w])
        assert_close([result, updated], [[3 * step] * 2, [step + 1] * 2])
        updated[:] = 0
    assert w.tolist() == [3, 3]
    assert program.parameters()[0] is w


def test_a_feed_may_have_any_layout(program, rng):
    y, array = gd.sin(data("x", [None, 3])), rng.normal(size=(6, 6))
    for x in (
        array[::2, ::-2],
        array[:3].T,
        np.broadcast_to(0.5, (4, 3)),
        array[:, :3].astype(">f8"),
    ):
        assert_close(run(program, [y], "native", x=x), [np.sin(x)])


def test_random_numbers_are_drawn_for_each_run(program):
    noise = gd.random.uniform(0.0, 1.0, (3,))
    executor = gd.static.Executor()
    assert not np.array_equal(executor.run(program, {}, noise), executor.run(program, {}, noise))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": None}, ValueError, "'x'.*missing"),
        ({"k": None}, ValueError, "'k'.*missing"),
        ({"z": 1.0}, ValueError, "no feed 'z'"),
        ({"x": np.ones((3, 5))}, ValueError, r"'x' has the shape \(3, 5\).*n0, 2"),
        ({"x": np.ones(3)}, ValueError, r"'x' has the shape \(3,\)"),
        ({"y": np.ones((4, 2))}, ValueError, r"x \(3, 2\), y \(4, 2\).*add"),
        ({"y": np.ones((1, 2))}, ValueError, r"y \(1, 2\).*add"),
        ({"t": np.ones(4)}, ValueError, r"'t' has the shape \(4,\).*n0 = 3"),
        ({"x": np.ones((2, 2)), "y": np.ones((2, 2)), "t": [1, 2]}, ValueError, "getitem"),
        ({"k": 0.5}, TypeError, "'k' is float64"),
        ({"k": 2**40}, ValueError, "'k'.*don't fit in int32"),
        ({"x": [[1], [2, 3]]}, ValueError, "'x' is not an array"),
    ],
)
def test_a_bad_feed_is_named_and_updates_nothing(changes, error, message):
    w = gd.nn.Parameter(np.array(1.0))
    with gd.static.program_guard(gd.static.Program()) as program:
        x, y, k = data("x", [None, 2]), data("y", [None, 2]), data("k", [], "int32")
        loss = gd.sum((x + y)[2] * w * k) * data("t", x.shape[:1]).sum()
        gd.optim.SGD([w], lr=1.0).minimize(loss)
    feed = {"x": np.ones((3, 2)), "y": np.ones((3, 2)), "k": 2, "t": np.ones(3)} | changes
    with pytest.raises(error, match=message):
        run(program, [loss], **{name: value for name, value in feed.items() if value is not None})
    assert w.item() == 1


def test_a_bad_fetch_is_named(program):
    with gd.static.program_guard(gd.static.Program()):
        foreign = data("x", [1])
    with pytest.raises(ValueError, match=r"fetch_list\[0\].*another program"):
        run(program, [foreign])
    with pytest.raises(ValueError, match="another program"):
        foreign + 1
    with pytest.raises(TypeError, match=r"fetch_list\[0\] must be a variable"):
        run(program, ["x"])
    with gd.static.program_guard(gd.static.Program()):
        rows = data("x", [None]).shape
    with pytest.raises(ValueError, match="size of another program"):
        run(program, [gd.zeros(rows)])


@pytest.mark.parametrize("use", [len, list, lambda x: x[::2], lambda x: x.reshape(-1, 2)])
def test_what_needs_the_row_count_says_so(program, use):
    with pytest.raises(TypeError, match="None in a shape"):
        use(data("x", [None]))


def test_random_numbers_are_drawn_for_the_rows_that_are_fed(program):
    x = variable("x", [None, 2])
    draws = [
        gd.random.uniform(0.0, 1.0, x.shape),
        gd.func.vmap(lambda row: gd.random.uniform(0.0, 1.0, row.shape))(x),
    ]
    for rows in (3, 5):
        found = run(program, draws, x=np.ones((rows, 2)))
        assert np.shape(found) == (2, rows, 2)
        assert len(np.unique(found)) == 4 * rows


def test_a_run_is_not_frozen_into_a_compiled_function():
    main, weight = gd.static.Program(), gd.nn.Parameter(1.0)
    with gd.static.program_guard(main):
        doubled = 2 * weight
    executor = gd.static.Executor("numpy")
    with pytest.raises(RuntimeError, match="taken for constants"):
        gd.jit(lambda x: x * executor.run(main, {}, [doubled])[0])(1.0)
