"""The primitives, as functions. They neither broadcast nor promote.

Operands are positional and parameters are keywords, as a listing shows them:
`sum_p(x, axes=(0,))`. They run eagerly and under `gd.jit` too.
"""

from collections.abc import Callable
from typing import Any

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.static.signatures import checked_params

__all__ = [
    "abs_p",
    "add_p",
    "broadcast_p",
    "concat_p",
    "contract_p",
    "convert_p",
    "cos_p",
    "div_p",
    "equal_p",
    "exp_p",
    "less_equal_p",
    "less_p",
    "log_p",
    "logical_and_p",
    "logical_not_p",
    "logical_or_p",
    "mul_p",
    "neg_p",
    "not_equal_p",
    "pad_p",
    "permute_p",
    "pow_p",
    "reshape_p",
    "sech2_p",
    "sign_p",
    "sin_p",
    "slice_p",
    "sqrt_p",
    "stop_gradient_p",
    "sub_p",
    "sum_p",
    "tanh_p",
    "where_p",
]


def _function(primitive: p.Primitive) -> Callable[..., Tensor]:
    def body(*operands: Any, **params: Any) -> Tensor:
        checked = checked_params(primitive, len(operands), params)
        return emit(primitive, *map(as_tensor, operands), **checked)

    body.__name__ = body.__qualname__ = primitive.name
    body.__doc__ = f"Apply the primitive {primitive.name}."
    return operator(body)


abs_p = _function(p.abs_)
add_p = _function(p.add)
broadcast_p = _function(p.broadcast)
concat_p = _function(p.concat)
contract_p = _function(p.contract)
convert_p = _function(p.convert)
cos_p = _function(p.cos)
div_p = _function(p.div)
equal_p = _function(p.equal)
exp_p = _function(p.exp)
less_equal_p = _function(p.less_equal)
less_p = _function(p.less)
log_p = _function(p.log)
logical_and_p = _function(p.logical_and)
logical_not_p = _function(p.logical_not)
logical_or_p = _function(p.logical_or)
mul_p = _function(p.mul)
neg_p = _function(p.neg)
not_equal_p = _function(p.not_equal)
pad_p = _function(p.pad)
permute_p = _function(p.permute)
pow_p = _function(p.pow_)
reshape_p = _function(p.reshape)
sech2_p = _function(p.sech2)
sign_p = _function(p.sign)
sin_p = _function(p.sin)
slice_p = _function(p.slice_)
sqrt_p = _function(p.sqrt)
stop_gradient_p = _function(p.stop_gradient)
sub_p = _function(p.sub)
sum_p = _function(p.reduce_sum)
tanh_p = _function(p.tanh)
where_p = _function(p.where)
