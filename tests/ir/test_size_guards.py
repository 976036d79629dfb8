"""Guards on sizes, against the same questions asked of plain ints."""

import itertools

import pytest

from gradatim.ir.size_guards import Coincidence, SizeGuards, evaluator, free_symbols
from gradatim.ir.sizes import UnknownSize, derived, new_symbol, size_of, substitute

N, M = new_symbol("n", 17), new_symbol("m", 6)
SIZES = size_of(N), size_of(M)
GRID = list(itertools.product(range(1, 30), range(1, 12)))


@pytest.mark.parametrize(
    "question",
    [
        lambda n, m: n > 12,
        lambda n, m: 3 * n - 2 <= 7 * m + 11,
        lambda n, m: 40 - 2 * n >= 5,
        lambda n, m: n * m < 120,
        lambda n, m: bool(m - n),
        lambda n, m: int(n // 4),
        lambda n, m: int((m - n) // 3),
        lambda n, m: int(n % m),
        lambda n, m: int(100 // n),
        lambda n, m: len(range(m)),
    ],
)
def test_the_guards_pass_exactly_where_the_answer_is_the_same(question):
    guards = SizeGuards()
    answer = guards.run(question, *SIZES)
    assert answer == question(17, 6)
    check = guards.checker()
    passing = [(n, m) for n, m in GRID if check({N: n, M: m})]
    alike = [(n, m) for n, m in GRID if question(n, m) == answer]
    # Whether a size is zero is answered by its sign.
    assert passing == alike or passing == [(n, m) for n, m in alike if m < n]


def test_different_formulas_must_stay_different():
    guards = SizeGuards()
    assert not guards.run(lambda n, m: n == 2 * m or 2 * n == 10, *SIZES)
    check = guards.checker()
    assert all(check({N: n, M: m}) == (n not in (2 * m, 5)) for n, m in GRID)


def test_a_coincidence_gives_the_substitution_that_removes_it():
    with pytest.raises(Coincidence) as raised:
        SizeGuards().run(lambda n, m: n + 1 == 3 * m, *SIZES)
    assert raised.value.solution() == (N, 3 * size_of(M) - 1)


def test_formulas_follow_every_size_with_no_guard():
    def formulas(n, m):
        return n // 2, (n - n // 2, 6 * n * m // (2 * m)), derived(max, n, m * m) % 5

    symbolic = SizeGuards().run(formulas, *SIZES)
    assert free_symbols(symbolic) == {N, M}
    evaluate = evaluator(symbolic)
    for n, m in GRID:
        assert tuple(evaluate({N: n, M: m})) == substitute(symbolic, {N: n, M: m}) == formulas(n, m)


def test_without_guards_or_an_example_there_is_no_answer():
    with pytest.raises(UnknownSize):
        assert size_of(N) > 3
    with pytest.raises(UnknownSize):
        SizeGuards().run(lambda: size_of(new_symbol("k")) > 3)
