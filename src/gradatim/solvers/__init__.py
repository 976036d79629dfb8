"""Solvers for differential, nonlinear and linear equations, with derivatives of any order."""

from gradatim.solvers._events import odeint_event
from gradatim.solvers._krylov import cg, gmres
from gradatim.solvers._minimize import minimize
from gradatim.solvers._newton import fixed_point, root
from gradatim.solvers._odeint import odeint

__all__ = ["cg", "fixed_point", "gmres", "minimize", "odeint", "odeint_event", "root"]
