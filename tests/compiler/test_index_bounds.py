"""Indices whose bounds show that they need no check."""

import numpy as np
import pytest

import gradatim as gd
from gradatim.compiler.rewrite.indices import checks_of
from gradatim.ir import graph_of


@pytest.mark.parametrize(
    "index, fails",
    [
        (lambda i: i % 5, False),
        (lambda i: gd.clip(i, 0, 3) + i % 2, False),
        (lambda i: 4 - 2 * (i % 3), False),
        (lambda i: i % 6, True),
        (lambda i: i % 3 + i % 4, True),
        (lambda i: gd.minimum(i, 4), True),
        (lambda i: (i % 3).astype("int32") * np.int32(2**30) * np.int32(3), True),
    ],
)
def test_an_index_goes_unchecked_only_if_its_bounds_are_in_range(index, fails):
    table, i = np.arange(5.0), np.arange(-30, 30)
    compiled = gd.jit(lambda table, i: table[index(i)])
    assert any(checks_of(graph_of(compiled.program(table, i)).outputs)) == fails
    if fails:
        with pytest.raises(IndexError):
            compiled(table, i)
    else:
        assert compiled(table, i).tolist() == table[np.asarray(index(i))].tolist()
