import numpy as np
import pytest
from static_programs import assert_close, names, run, variable

import gradatim as gd
from gradatim.static import Program, data, gradients, program_guard


def test_feeds_parameters_and_constants_are_no_operations():
    w = gd.nn.Parameter(np.ones((2, 3)))
    with program_guard(Program()) as program:
        gd.tanh(data("x", [None, 2]) @ w + 1.5)
    assert names(program) == ["matmul", "add", "tanh"]
    assert str(program).splitlines() == [
        "x: float64[n0, 2]",
        "param0: float64[2, 3]",
        "v0: float64[n0, 3] = matmul(x, param0)",
        "v1: float64[n0, 3] = add(v0, 1.5)",
        "v2: float64[n0, 3] = tanh(v1)",
    ]


def test_the_picture_has_a_node_for_each_line_and_an_edge_for_each_use(program):
    x = data('the "x"', [1])
    gd.sin(x) * x
    assert program.to_dot().splitlines() == [
        "digraph program {",
        r'  n0 [label="the \"x\": float64[1]", shape=ellipse];',
        r'  n1 [label="v0: float64[1] = sin(the \"x\")", shape=box];',
        "  n0 -> n1;",
        r'  n2 [label="v1: float64[1] = multiply(v0, the \"x\")", shape=box];',
        "  n1 -> n2;",
        "  n0 -> n2;",
        "}",
    ]


def test_a_clone_is_extended_and_transformed_apart(switch):
    w = gd.nn.Parameter(np.array(2.0))
    with program_guard(Program()) as program:
        x = variable("x", [None])
        loss = gd.sum(w * x * x)
    listing, clone = str(program), program.clone()
    with program_guard(clone):
        (dx,) = gradients(loss, x)
        gd.optim.SGD([w], lr=1.0).minimize(loss)
        data("more", [1])
        gd.prim.orig2prim()
    assert str(program) == listing
    assert run(program, [loss], x=[3.0]) == [18]
    assert w.item() == 2
    with pytest.raises(ValueError, match="another program"):
        run(program, [dx], x=[3.0])
    with program_guard(program):
        later = loss + 1
    with pytest.raises(ValueError, match="another program"):
        run(clone, [later], x=[3.0])
    assert_close(run(clone, [loss, dx], x=[3.0]), [18, [12]])
    assert w.item() == -7


def test_a_write_to_a_variable_stays_in_its_program():
    with program_guard(Program()) as program:
        y = data("x", [2]) * 2
    first, second = program.clone(), program.clone()
    with program_guard(first):
        y[0] = 5.0
    with program_guard(program):
        y += 1
    for each, expected in [(first, [5, 2]), (second, [2, 2]), (program, [3, 3])]:
        assert_close(run(each, [y], x=[1.0, 1.0]), [expected])


def test_a_long_chain_is_ordinary(program):
    y = x = variable("x", [None])
    for _ in range(1500):
        y = y + x
    (dx,) = gradients(y, x)
    gd.prim.prim2orig()
    assert_close(run(program, [dx], x=[1.0]), [[1501]])


def test_bad_declarations_are_named(program):
    data("x", [1])
    with pytest.raises(ValueError, match="'x' already"):
        data("x", [1])
    for size in (-2, 1.5, "3"):
        with pytest.raises(ValueError, match="size of 'y'"):
            data("y", [size])
    with pytest.raises(TypeError, match="Program"), program_guard(None):
        pass


def test_data_needs_a_guard():
    with pytest.raises(RuntimeError, match="program_guard"):
        data("x", [1])
