"""Cut values from their history, and call a module with parameters other than its own."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradatim import tree as trees
from gradatim.core.conversion import as_tensor, detach
from gradatim.func.arguments import ARRAYS


def stop_gradient(tree: Any) -> Any:
    """Return `tree` with the same values, through which no derivative passes."""
    return trees.map(lambda x: detach(as_tensor(x)) if isinstance(x, ARRAYS) else x, tree)


def functional_call(
    module: Any, params: Mapping[str, Any] | Iterable[tuple[str, Any]], /, *args: Any, **kwargs: Any
) -> Any:
    """Return `module(*args, **kwargs)`, with `params` in place of the parameters of those names."""
    own, swaps = dict(module.named_parameters()), []
    for name, value in dict(params).items():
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
            parameter._value, parameter._step = new._value, new._step
        result = module(*args, **kwargs)
        lent = {id(parameter): new for parameter, _, new in swaps}
        leaves = trees.leaves(result)
        if any(id(leaf) in lent for leaf in leaves):
            return trees.map(lambda leaf: lent.get(id(leaf), leaf), result)
        return result
    finally:
        for parameter, old, _ in swaps:
            parameter._value, parameter._step = old._value, old._step
