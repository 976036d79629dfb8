import numpy as np
import pytest

from gradatim import primitives as p
from gradatim.ir import Graph, Node, Program, array_type, check, constant, placeholder, toposort

VECTOR = array_type((3,), np.dtype("float64"))


def test_a_long_chain_is_walked_and_copied_without_recursion():
    y = x = placeholder(VECTOR)
    for _ in range(5_000):
        y = p.sin(y)
    other = placeholder(VECTOR)
    copied = toposort(Graph((x,), (y,)).apply([other]))
    assert (len(copied), copied[0]) == (5_001, other)


def test_equal_expressions_are_one_node_but_signed_zeros_are_two():
    x, y = placeholder(VECTOR), placeholder(VECTOR)
    assert p.add(x, y) is p.add(y, x)
    assert constant(0.0) is not constant(-0.0)


def test_the_check_finds_an_undeclared_input_and_a_wrong_type():
    x = placeholder(VECTOR)
    with pytest.raises(TypeError, match="doesn't declare"):
        check(Graph((), (p.sin(x),)))
    with pytest.raises(TypeError, match="sin_p"):
        check(Graph((x,), (Node(p.sin, (x,), {}, array_type((4,), VECTOR.dtype)),)))


def test_the_listing_names_inputs_operations_and_results():
    x = placeholder(VECTOR)
    listing = str(Program(Graph((x,), (p.reduce_sum(x, axes=(0,)), x))))
    assert listing == "in0: float64[3]\nv0: float64[] = sum_p(in0, axes=(0,))\nreturn v0, in0"
