"""A check raises with its numbers wherever it is, and only if it runs."""

import numpy as np
import pytest

import gradatim as gd
from gradatim import func
from gradatim.func.closures import checked


def small(x):
    return checked(x, x > 10, "{} is more than {}.", x, gd.asarray(10))


def tripled(x):
    return func.fori_loop(0, 3, lambda _, x: 3 * small(x), x)


def test_a_loop_reports_its_first_failure(mode):
    assert mode(tripled)(np.array(1.0)).item() == 27
    for f in (tripled, func.grad(tripled)):
        with pytest.raises(RuntimeError, match=r"^12 is more than 10\.$"):
            mode(f)(np.array(4.0))


def test_vmap_names_the_example(mode):
    with pytest.raises(RuntimeError, match=r"^12 is .* example 2 of vmap\."):
        mode(func.vmap(tripled))(np.array([1.0, 0.5, 4.0]))
    with pytest.raises(RuntimeError, match=r"^11 is .* example \(0, 1\) of vmap.* too: \(1, 0\)"):
        mode(func.vmap(func.vmap(small)))(np.array([[1.0, 11.0], [12.0, 1.0]]))


def test_a_branch_not_taken_does_not_raise(mode):
    def f(x):
        return func.cond(x < 20, small, lambda x: -x, x)

    assert mode(func.vmap(f))(np.array([1.0, 30.0])).tolist() == [1, -30]
    with pytest.raises(RuntimeError, match="15 is more"):
        mode(f)(np.array(15.0))


def test_a_compiled_loop_needs_no_host_call():
    assert "Python" not in gd.jit(tripled).explain(np.array(1.0))
