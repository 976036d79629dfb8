"""The primitives, as functions. They neither broadcast nor promote.

Operands are positional and parameters are keywords, as a listing shows them:
`sum_p(x, axes=(0,))`. They run eagerly and under `gd.jit` too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradatim import primitives as p
from gradatim.core.conversion import as_tensor
from gradatim.core.operator import emit, emit_all, operator
from gradatim.core.tensor import Tensor
from gradatim.static.signatures import checked_params

# These two stand for symbolic sizes, which only a program holds.
__all__ = sorted(p.BY_NAME.keys() - {p.fit.name, p.size.name})


def _function(primitive: p.Primitive) -> Callable[..., Tensor]:
    def body(*operands: Any, **params: Any) -> Any:
        checked = checked_params(primitive, len(operands), params)
        if isinstance(primitive, p.MultipleResults):
            return tuple(emit_all(primitive, *map(as_tensor, operands), **checked))
        return emit(primitive, *map(as_tensor, operands), **checked)

    body.__name__ = body.__qualname__ = primitive.name
    body.__doc__ = f"Apply the primitive {primitive.name}."
    return operator(body)


globals().update({name: _function(p.BY_NAME[name]) for name in __all__})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Tensor]: ...
