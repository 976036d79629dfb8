"""Sparse matrices and their solves, against SciPy and PyTorch's dense derivatives."""

import gc

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
import torch

import gradatim as gd
from gradatim.backends.native import native_program
from gradatim.ir import graph_of
from gradatim.primitives import superlu

F = gd.func
RNG = np.random.default_rng(1)
N = 5
# Some places are repeated.
ROWS, COLUMNS = np.hstack([np.tile(np.arange(N), (2, 1)), RNG.integers(0, N, (2, 14))])
VALUES = np.concatenate([np.full(N, 6.0), RNG.normal(size=14)])
B, SIDES, DIRECTION = RNG.normal(size=N), RNG.normal(size=(N, 3)), RNG.normal(size=len(VALUES))
REFERENCE = scipy.sparse.coo_array((VALUES, (ROWS, COLUMNS)), shape=(N, N))
DENSE = REFERENCE.toarray()


def matrix(values=VALUES):
    return gd.sparse.matrix((values, (ROWS, COLUMNS)), (N, N))


def close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def factorisations(monkeypatch):
    made, factorise = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda a: made.append(1) or factorise(a))
    superlu._kept.clear()
    return made


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil", "dia"])
def test_a_matrix_of_scipys_keeps_its_numbers(form):
    source = scipy.sparse.csr_matrix(DENSE[:3]).asformat(form)
    a = gd.sparse.matrix(source)
    assert a.shape == (3, N) and a.T.shape == (N, 3)
    close(a.to_dense(), DENSE[:3])
    close(a.T.to_scipy().toarray(), DENSE[:3].T)
    close(a @ B, DENSE[:3] @ B)
    close(a @ SIDES, DENSE[:3] @ SIDES)
    close(SIDES @ a, SIDES @ DENSE[:3])
    close(gd.asarray(B[:3]) @ a, B[:3] @ DENSE[:3])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("line", [(), (3,), (64,), (37,)])
def test_a_long_product_is_one_native_loop(line, dtype):
    # Whole numbers add up exactly, in any order.
    values, x = (RNG.integers(-9, 9, shape).astype(dtype) for shape in (400, (*line, 30)))
    rows, columns = np.sort(RNG.integers(1, 20, 400)), RNG.integers(0, 30, 400)
    a = gd.sparse.matrix((values, (rows, columns)), (21, 30))
    dense = scipy.sparse.coo_array((values, (rows, columns)), shape=(21, 30)).toarray()
    normal = gd.jit(lambda x: F.fori_loop(0, 1, lambda i, y: a.T @ (a @ y), x.T) + a.T @ (a @ x.T))
    assert normal(x).dtype == dtype
    np.testing.assert_array_equal(normal(x), 2 * dense.T @ dense @ x.T)
    schedule = str(native_program(graph_of(normal.program(x))))
    assert "sparse_product" in schedule and "scatter_add" not in schedule


def test_that_loop_checks_its_indices_and_keeps_its_digits():
    f = gd.jit(lambda v, x, i, j: gd.index_add(gd.zeros(2, dtype=v.dtype), 0, i, v * x[j]))
    values, x, last = np.full(10**6, 0.1, np.float32), np.float32([5, 1]), np.full(10**6, -1)
    close(f(values, x, last + 1, last), [1e5, 0], 1e-7)
    last[7] = 2**40
    with pytest.raises(IndexError, match="out of range"):
        f(values, x, 0 * last, last)


def test_an_idle_example_may_have_a_singular_matrix():
    def solved(v):
        return F.cond(v[0] > 0, lambda: gd.sparse.solve(matrix(v), B), lambda: gd.asarray(B))

    close(gd.jit(F.vmap(solved))(np.stack([0 * VALUES, VALUES])), [B, np.linalg.solve(DENSE, B)])


def test_sums_and_multiples():
    a = matrix()
    combined = gd.asarray(2.0) * a - a.T / 4 + scipy.sparse.eye_array(N) + np.float64(3) * -a
    close(combined.to_dense(), np.eye(N) - DENSE - DENSE.T / 4)


def test_a_matrix_passes_through_compiled_functions_and_loops():
    a = matrix()
    power = gd.jit(lambda a, x: F.fori_loop(0, 3, lambda i, x: a @ x, x), strict=True)
    close(power(a, B), np.linalg.matrix_power(DENSE, 3) @ B)
    close(power(a.T * 2, B), np.linalg.matrix_power(2 * DENSE.T, 3) @ B)
    close(gd.jit(matrix)(VALUES).to_dense(), DENSE)


def test_a_compiled_function_sees_changes_to_the_matrices_that_it_closes_over():
    source, a = REFERENCE.tocsr(), matrix()
    f = gd.jit(lambda x: gd.sparse.matrix(source) @ x + gd.sparse.solve(a, x))
    close(f(B), DENSE @ B + np.linalg.solve(DENSE, B))
    source.data *= 2
    a.values *= 4
    close(f(B), 2 * DENSE @ B + np.linalg.solve(DENSE, B) / 4)


def loss(values, b):
    a = matrix(values**2)
    return gd.sum(gd.sin(gd.sparse.solve(a, a.T @ b)))


def dense_loss(values, b):
    places = torch.tensor(ROWS), torch.tensor(COLUMNS)
    a = torch.zeros(N, N, dtype=values.dtype).index_put(places, values**2, accumulate=True)
    # PyTorch's own solve is wrong in reverse mode over forward mode.
    return torch.sum(torch.sin(torch.linalg.inv(a) @ a.T @ b))


def derivatives(func, f, direction):
    """Return the function that gives some of orders one to three, in both modes."""

    def slope(values, b):
        return func.jvp(lambda v: f(v, b), (values,), (direction,))[1]

    def third(values, b):
        return func.jacrev(func.jacrev(slope), 1)(values, b)

    return lambda *args: (
        *func.grad(f, (0, 1))(*args),
        func.jacfwd(func.grad(f))(*args),
        third(*args),
    )


@pytest.fixture(scope="module")
def expected():
    f = derivatives(torch.func, dense_loss, torch.tensor(DIRECTION))
    return f(torch.tensor(VALUES), torch.tensor(SIDES))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("compiled", [False, True])
def test_one_factorisation_serves_all_the_derivatives(compiled, expected, factorisations):
    f = derivatives(F, loss, DIRECTION)
    found = (gd.jit(f) if compiled else f)(VALUES, SIDES)
    for ours, theirs in zip(found, expected, strict=True):
        close(ours, theirs, 1e-11)
    assert len(factorisations) == 1


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_other_engines_solve_on_the_host(backend, factorisations):
    f = F.grad(lambda b: gd.sparse.solve(matrix(), b) @ b)
    close(gd.jit(f, backend=backend)(B), np.linalg.solve(DENSE, B) + np.linalg.solve(DENSE.T, B))
    assert len(factorisations) == 1


def test_a_large_factorisation_lasts_until_the_backward_pass_and_no_longer(
    factorisations, monkeypatch
):
    monkeypatch.setattr(superlu, "_BYTES_KEPT", 0)
    values = gd.variable(VALUES)
    x = gd.sparse.solve(matrix(values * 2), gd.sparse.solve(matrix(values * 3), B))
    (slopes,) = gd.grad(gd.sum(x), values)
    # It is homogeneous, of degree -2.
    close(slopes @ VALUES, -2 * np.linalg.solve(6 * DENSE @ DENSE, B).sum())
    del x
    gc.collect()
    assert len(factorisations) == 2 and not superlu._kept
    gd.jit(F.grad(loss))(VALUES, B)
    assert len(factorisations) == 3


def test_values_that_change_in_place_are_factorised_again():
    values, solve = VALUES.copy(), gd.jit(lambda v: gd.sparse.solve(matrix(v), B))
    solve(values)
    values *= 2
    close(solve(values), np.linalg.solve(2 * DENSE, B))
    swapped = gd.sparse.matrix((values, (COLUMNS, (ROWS + 1) % N)))
    close(gd.sparse.solve(swapped, B), np.linalg.solve(np.roll(2 * DENSE.T, 1, axis=1), B))


def test_implicit_steps_share_a_factorisation(factorisations):
    def last(scale):
        a = matrix(scale * VALUES)
        return gd.sum(F.fori_loop(0, 6, lambda i, x: gd.sparse.solve(a, x), B))

    total = np.sum(np.linalg.matrix_power(DENSE, -6) @ B)
    np.testing.assert_allclose(gd.jit(F.grad(F.grad(last)))(np.float64(1)), 42 * total, rtol=1e-12)
    assert len(factorisations) == 1


def test_examples_have_their_own_matrices_and_faults():
    values = np.stack([VALUES, np.full_like(VALUES, np.nan), 2 * VALUES])
    solve = F.vmap(lambda v: gd.sparse.solve(matrix(v), B))
    close(solve(values), np.outer([1, np.nan, 0.5], np.linalg.solve(DENSE, B)))
    close(
        F.vmap(lambda b: gd.sparse.solve(REFERENCE, b), 1, 1)(SIDES), np.linalg.solve(DENSE, SIDES)
    )
    values[1] = 0
    with pytest.raises(RuntimeError, match="matrix of example 1 is singular"):
        gd.jit(solve)(values)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_dtypes(dtype):
    values = (VALUES * (1 + 1j * DIRECTION if dtype == "complex128" else 1)).astype(dtype)
    dense = scipy.sparse.coo_array((values, (ROWS, COLUMNS))).toarray()
    x, pull_back = F.vjp(lambda b: gd.sparse.solve(matrix(values), b), B.astype(dtype))
    assert x.dtype == dtype
    close(x, np.linalg.solve(dense, B), 1e-6)
    close(pull_back(B.astype(dtype))[0], np.linalg.solve(dense.conj().T, B), 1e-6)


def test_the_smallest_matrices():
    one = gd.jit(lambda v: gd.sparse.solve(gd.sparse.matrix((v[None], ([0], [0]))), [1.0]) ** 0.5)
    close(F.jvp(one, (np.float64(4),), (np.float64(1),))[1], [-1 / 16])
    empty = gd.sparse.matrix(([], ([], [])), (2, 2))
    close(empty @ np.ones(2), [0, 0])
    assert gd.sparse.solve(gd.sparse.matrix(([], ([], []))), np.ones(0)).shape == (0,)
    with pytest.raises(RuntimeError, match="singular"):
        gd.sparse.solve(empty, np.ones(2))


def test_a_program_with_a_solve_is_saved_and_onnx_refuses_it(tmp_path):
    with gd.static.program_guard(gd.static.Program()) as program:
        x = gd.sparse.solve(gd.sparse.matrix(REFERENCE), gd.static.data("b", [N, None], "float64"))
    gd.prim.orig2prim(program)
    gd.prim.prim2orig(program)
    gd.static.save(program, tmp_path / "program", [x])
    loaded, fetches = gd.static.load(tmp_path / "program")
    close(gd.static.Executor().run(loaded, {"b": SIDES}, fetches)[0], np.linalg.solve(DENSE, SIDES))
    with pytest.raises(NotImplementedError, match="sparse_solve"):
        gd.export.to_onnx(lambda b: gd.sparse.solve(REFERENCE, b), (B,), tmp_path / "x.onnx")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gd.sparse.matrix(DENSE), TypeError, "csr_array"),
        (lambda: gd.sparse.matrix(([1.0], ([0], [0, 1]))), ValueError, "one length"),
        (lambda: gd.sparse.matrix(([1.0], ([0], [-1])), (2, 2)), IndexError, "-1 is not between"),
        (lambda: gd.sparse.matrix(([1.0], ([2], [0])), (2, 2)), IndexError, "2 is out of range"),
        (lambda: gd.sparse.matrix(([1.0], ([0.5], [0]))), IndexError, "must be integers"),
        (lambda: gd.sparse.matrix(([1.0], ([0], [0])), 3), ValueError, "two integers"),
        (lambda: gd.sparse.matrix(REFERENCE, (2, 2)), ValueError, "expected the shape"),
        (lambda: gd.jit(lambda i: gd.sparse.matrix((B, (i, i))))(ROWS[:N]), TypeError, "the shape"),
        (lambda: matrix() @ B[1:], ValueError, "with 5 rows"),
        (lambda: matrix() @ matrix(), TypeError, "must be dense"),
        (lambda: matrix() * B, TypeError, "use @"),
        (lambda: matrix() + DENSE, TypeError, "to_dense"),
        (lambda: gd.sparse.solve(DENSE, B), TypeError, "gd.linalg.solve"),
        (lambda: gd.sparse.solve(REFERENCE.tocsr()[1:], B), ValueError, "square"),
        (lambda: gd.linalg.solve_banded((1, -1), SIDES.T, B), ValueError, "at least 0"),
        (lambda: gd.linalg.solve_banded((1, 2), SIDES.T, B), ValueError, "4 diagonals"),
        (lambda: gd.linalg.solve_banded((1, 1), SIDES.T, B[1:]), ValueError, "don't fit"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("counts", [(1, 1), (2, 0)])
def test_a_band_ignores_its_corners_and_the_faults_of_its_neighbours(counts):
    offsets = np.arange(N) + np.arange(3)[:, None] - counts[1]
    band = np.where((offsets < 0) | (offsets >= N), np.nan, SIDES.T)
    x = scipy.linalg.solve_banded(counts, SIDES.T, B)
    found = gd.linalg.solve_banded(counts, np.stack([band, 0 * band, 2 * band]), B)
    close(found, np.outer([1, np.nan, 0.5], x))
    slopes = F.grad(lambda band: gd.sum(gd.linalg.solve_banded(counts, band, B)))(band).numpy()
    assert not slopes[np.isnan(band)].any()
    close(np.sum(slopes * SIDES.T), -x.sum(), 1e-10)


def test_pythons_sum_adds_up_matrices():
    parts = [gd.sparse.matrix(scipy.sparse.eye_array(2, k=k)) for k in (0, 1, 1)]
    assert sum(parts).to_dense().tolist() == [[1, 2], [0, 1]]
