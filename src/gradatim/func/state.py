"""Cut values from their history, and call a module with parameters other than its own."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradatim import tree as trees
from gradatim.core.conversion import as_tensor, detach
from gradatim.core.tensor import Tensor
from gradatim.core.views import outdate, rooted
from gradatim.func.arguments import ARRAYS


def stop_gradient(tree: Any) -> Any:
    """Return `tree` with the same values, through which no derivative passes."""
    return trees.map(lambda x: detach(as_tensor(x)) if isinstance(x, ARRAYS) else x, tree)


def functional_call(
    module: Any, params: Mapping[str, Any] | Iterable[tuple[str, Any]], /, *args: Any, **kwargs: Any
) -> Any:
    """Return `module(*args, **kwargs)`, with `params` in place of the parameters of those names.

    They may name buffers too, if the call only reads those.
    """
    pairs = list(params.items() if isinstance(params, Mapping) else params)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError(
            "functional_call: params needs names. Pass dict(module.named_parameters())."
        )
    given, own, swaps = dict(pairs), dict(module.named_parameters()), []
    buffers = {} if given.keys() <= own.keys() else dict(module.named_buffers())
    own |= buffers
    for name, value in given.items():
        if name not in own:
            raise ValueError(f"functional_call: expected names among {list(own)}, got {name!r}.")
        parameter, value = own[name]._local(), as_tensor(value)._local()
        if value._type is not parameter._type:
            raise ValueError(
                f"functional_call: {name} must be {parameter._type}, got {value._type}."
            )
        swaps.append((parameter, parameter._alias(), value._alias()))
    # Changing the tensors, not the attributes, reaches every place that shares one.
    try:
        for parameter, _, new in swaps:
            _swap(parameter, new)
        result = module(*args, **kwargs)
        for name, (buffer, _, new) in zip(given, swaps, strict=True):
            if name in buffers and buffer._value is not new._value:
                raise RuntimeError(
                    f"functional_call: the module writes to {name}, and that would be lost. Leave "
                    "it out of params, or call eval()."
                )
        lent = {id(parameter): new for parameter, _, new in swaps}
        leaves = trees.leaves(result)
        # A view of a parameter would show that one's own value again.
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf._view and id(rooted(leaf)[0]) in lent:
                lent[id(leaf)] = leaf._alias()
        if any(id(leaf) in lent for leaf in leaves):
            return trees.map(lambda leaf: lent.get(id(leaf), leaf), result)
        return result
    finally:
        for parameter, old, _ in swaps:
            _swap(parameter, old)


def _swap(parameter: Tensor, new: Tensor) -> None:
    if parameter._home:
        parameter._home.before_write(parameter)
    outdate(parameter)
    parameter._value, parameter._step = new._value, new._step
