from fractions import Fraction

import numpy as np

from gradatim import primitives as p
from gradatim.autodiff.basis import Basis, Direction
from gradatim.autodiff.taylor import Taylor
from gradatim.ir import array_type, placeholder


def test_a_variable_that_is_met_late_may_be_the_older_one():
    scalar = array_type((), np.dtype(float))
    t = p.variable(placeholder(scalar), tag=0)
    of_t = p.sin(t)
    x = p.variable(placeholder(scalar), tag=1)
    both = {(Direction(tag, ()),): Fraction(1) for tag in (0, 1)}
    variables, basis = {1: x}, Basis([both])
    taylor = Taylor(variables)
    assert taylor.apply(both, p.sin(x), basis)
    variables[0] = t
    assert taylor.apply(both, of_t, basis)
