import itertools

import pytest

from gradatim.ir.sizes import may_equal, new_symbol, size_of, substitute, symbols

N, M = new_symbol("n"), new_symbol("m")
n, m = size_of(N), size_of(M)


@pytest.mark.parametrize(
    "formula",
    [
        lambda n, m: (n + 1) * (m - 2) - 3 * n,
        lambda n, m: 4 - n * n,
        lambda n, m: (6 * n + 2) // 2,
        lambda n, m: (n * n - m * m) // (n + m),
        lambda n, m: (n - 1) * 3 * m // (n - 1),
    ],
)
def test_arithmetic_commutes_with_substitution(formula):
    for a, b in itertools.product([2, 7], [1, 5]):
        assert substitute(((formula(n, m),), 3), {N: a, M: b}) == ((formula(a, b),), 3)


def test_equal_formulas_are_equal_and_constants_are_ints():
    assert {n * m + n: 1}[(1 + m) * n] == 1
    assert type(n + 2 - n) is int
    assert len({size_of(new_symbol("n")), n}) == 2
    assert set(symbols((n, (2, m * m)))) == {N, M}
    assert repr(2 * n - 1) == "2*n-1"


def test_only_certain_comparisons_are_answered():
    assert n >= 0
    assert n < n + 1
    assert not n + m < n
    for uncertain in (
        lambda: n == m,
        lambda: n > 0,
        lambda: n < m,
        lambda: n // 2,
        lambda: range(n),
    ):
        with pytest.raises(TypeError, match="None in a shape"):
            uncertain()


def test_sizes_that_differ_by_a_number_are_never_equal():
    assert may_equal(n, m)
    assert may_equal(3, n)
    assert not may_equal(n, n + 1)
    assert not may_equal(2, 3)
