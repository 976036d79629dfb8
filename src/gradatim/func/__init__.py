"""Transforms from functions to functions, with JAX's signatures. They nest in any order."""

import typing as _typing

from gradatim.core import foreign as _foreign
from gradatim.func.branches import checkpoint, cond, switch
from gradatim.func.callbacks import callback
from gradatim.func.custom import custom_jvp
from gradatim.func.custom_reverse import custom_vjp
from gradatim.func.forward import derivative, hvp, jvp, linearize, taylor
from gradatim.func.jacobians import hessian, jacfwd, jacobian, jacrev
from gradatim.func.laplacians import laplacian, value_grad_and_laplacian
from gradatim.func.loops import fori_loop, scan, while_loop
from gradatim.func.mapping import vmap
from gradatim.func.reverse import grad, value_and_grad, vjp
from gradatim.func.state import functional_call, stack_module_state, stop_gradient

__all__ = [
    "callback",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "derivative",
    "fori_loop",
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
    "scan",
    "stack_module_state",
    "stop_gradient",
    "switch",
    "taylor",
    "value_and_grad",
    "value_grad_and_laplacian",
    "vjp",
    "vmap",
    "while_loop",
]

_REMEDIES = {"remat": "Use gd.func.checkpoint.", "pure_callback": "Use gd.func.callback."}

if not _typing.TYPE_CHECKING:  # Type checkers would accept any name.
    __getattr__ = _foreign.module_lacks(__name__, _REMEDIES)
