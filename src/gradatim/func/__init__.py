"""Transforms from functions to functions, with JAX's signatures. They nest in any order."""

import typing as _typing

from gradatim.core import foreign as _foreign
from gradatim.func.custom import custom_jvp
from gradatim.func.forward import derivative, hvp, jvp, linearize, taylor
from gradatim.func.jacobians import hessian, jacfwd, jacobian, jacrev
from gradatim.func.laplacians import laplacian, value_grad_and_laplacian
from gradatim.func.mapping import vmap
from gradatim.func.reverse import grad, value_and_grad, vjp
from gradatim.func.state import functional_call, stop_gradient

__all__ = [
    "custom_jvp",
    "derivative",
    "functional_call",
    "grad",
    "hessian",
    "hvp",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jvp",
    "laplacian",
    "linearize",
    "stop_gradient",
    "taylor",
    "value_and_grad",
    "value_grad_and_laplacian",
    "vjp",
    "vmap",
]

_REMEDIES = {"custom_vjp": "Use gd.PyLayer, or gd.func.custom_jvp, which serves both modes."}

if not _typing.TYPE_CHECKING:  # Type checkers would accept any name.
    __getattr__ = _foreign.module_lacks(__name__, _REMEDIES)
