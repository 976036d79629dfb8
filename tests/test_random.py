import numpy as np
import pytest
from scipy import stats

import gradatim as gd
from gradatim import random

WEIGHTS = np.array([1.0, 0.0, 3.0, 4.0])
DRAWS = {
    "randint": lambda w: random.randint(-2, 5, (3, 4)),
    "randint of tensors": lambda w: random.randint(-1, (9 * w).astype("int64"), (3, 4)),
    "permutation": lambda w: random.permutation(9),
    "choice": lambda w: random.choice(9, (2, 5)),
    "distinct": lambda w: random.choice(90, 5, replace=False),
    "weighted": lambda w: random.choice(4, 20, p=w**2),
    "weighted and distinct": lambda w: random.choice(40, 9, gd.tile(w, (10,)), replace=False),
    "sobol": lambda w: random.sobol(5, 3),
}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_compiled_draws_are_the_eager_ones_and_resume(backend):
    pytest.importorskip("torch" if backend == "torch" else "numpy")

    def draws(w):
        return [draw(w) for draw in DRAWS.values()]

    compiled, state = gd.jit(draws, backend), random.get_state()
    eager = [[x.tolist() for x in draws(gd.to_tensor(WEIGHTS))] for _ in range(2)]
    random.set_state(state)
    assert [[x.tolist() for x in compiled(WEIGHTS)] for _ in range(2)] == eager
    assert all(first != second for first, second in zip(*eager, strict=True))


@pytest.mark.parametrize("name", DRAWS)
def test_each_example_has_its_own_draw(name):
    first, second = gd.func.vmap(DRAWS[name])(np.array([WEIGHTS, WEIGHTS])).numpy()
    assert first.shape == DRAWS[name](gd.to_tensor(WEIGHTS)).shape and (first != second).any()


def test_the_frequencies_are_right():
    def follows(draws, weights):
        counts, taken = np.bincount(draws.numpy(), minlength=len(weights)), weights > 0
        expected = len(draws) * weights[taken] / weights.sum()
        return not counts[~taken].any() and stats.chisquare(counts[taken], expected).pvalue > 1e-3

    def many(draw):
        return gd.func.vmap(draw, axis_size=4000)()

    gd.seed(0)
    assert follows(random.randint(1, 4, 4000), np.array([0, 1, 1, 1]))
    assert follows(random.randint(gd.to_tensor(1), 4, 4000), np.array([0, 1, 1, 1]))
    assert follows(random.choice(4, 4000, WEIGHTS), WEIGHTS)
    orders = many(lambda: random.permutation(4))
    assert follows(orders[:, 2], np.ones(4)) and gd.all(gd.sort(orders) == gd.arange(4))
    pairs, p = many(lambda: random.choice(4, 2, WEIGHTS, replace=False)), WEIGHTS / 8
    assert follows(
        4 * pairs[:, 0] + pairs[:, 1], (np.outer(p / (1 - p), p) * (1 - np.eye(4))).ravel()
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sobol_points_fill_every_box_once_and_each_is_uniform(dtype):
    gd.seed(0)
    points = random.sobol(64, 2, dtype).numpy()
    for across in 2 ** np.arange(7):
        boxes = np.floor(points * [across, 64 // across])
        assert points.dtype == dtype and len(np.unique(boxes, axis=0)) == 64
    third = gd.func.vmap(lambda: random.sobol(3, 2, dtype)[2, 1], axis_size=2000)()
    assert stats.kstest(third.numpy(), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("compiled", [lambda f: f, gd.jit])
@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda w: random.randint(2, 2, 1), "above low"),
        (lambda w: random.randint(0, w.astype("int64"), 4), "above low"),
        (lambda w: random.permutation(-1), "negative"),
        (lambda w: random.choice(3, 4, replace=False), "can't take 4 of 3"),
        (lambda w: random.choice(0, 1), "can't take 1 of 0"),
        (lambda w: random.choice(3, 1, w), "must have the shape"),
        (lambda w: random.choice(4, 1, w - 1), "not negative"),
        (lambda w: random.choice(4, 1, w / w), "finite"),
        (lambda w: random.choice(4, 1, 0 * w), "at least 1"),
        (lambda w: random.choice(4, 4, w, replace=False), "at least 4"),
        (lambda w: random.sobol(4, 0), "d must be"),
    ],
)
def test_bad_arguments_are_named(compiled, draw, message):
    with pytest.raises(ValueError, match=message):
        compiled(draw)(gd.to_tensor(WEIGHTS))


def draws_of(source):
    return [
        source.uniform(0, 1, 2),
        source.normal(0, 1, 2),
        source.randint(0, 100, 2),
        source.permutation(5),
        source.choice(9, 3, p=np.arange(9), replace=False),
        source.sobol(2, 2),
        gd.func.vmap(lambda _: source.normal(0, 1, ()))(gd.zeros(2)),
        gd.func.scan(lambda _, x: (None, source.uniform(0, 1, ())), None, length=2)[1],
    ]


def test_a_generator_draws_as_the_seeded_module_does_and_leaves_it_alone(mode):
    gd.seed(3)
    expected = [gd.tree.map(gd.Tensor.tolist, draws_of(gd.random)) for _ in range(2)]
    shared, run = gd.random.get_state(), mode(draws_of)
    first, second = gd.random.Generator(3), gd.random.Generator(3)
    fresh = mode(lambda: draws_of(gd.random.Generator(3)))
    for values in expected:
        for found in (run(first), run(second)):
            assert gd.tree.map(gd.Tensor.tolist, found) == values
        assert gd.tree.map(gd.Tensor.tolist, fresh()) == expected[0]
    assert gd.random.get_state() == shared


def test_a_generator_is_restarted_and_a_profile_leaves_it_as_it_was():
    generator = gd.random.Generator(5)
    draw, state = gd.jit(lambda method: method(0, 1, 3), strict=True), generator.get_state()
    draw.profile(generator.normal)
    expected = np.random.default_rng(5).standard_normal(3).tolist()
    for restart in (lambda: None, lambda: generator.seed(5), lambda: generator.set_state(state)):
        restart()
        assert draw(generator.normal).tolist() == expected
    assert draw(gd.random.Generator(5).normal).tolist() == expected


@pytest.mark.parametrize("replace", [True, False])
def test_a_minibatch_needs_nothing_of_the_size_of_the_data(replace, mode):
    indices = mode(lambda: gd.random.choice(10**15, 64, replace=replace))()
    assert len(set(indices.tolist())) == 64
