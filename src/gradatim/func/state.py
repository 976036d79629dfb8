"""Cut values from their history, and call a module with parameters other than its own."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradatim import tree as trees
from gradatim.core.conversion import as_tensor, detach, to_tensor
from gradatim.core.tensor import Tensor
from gradatim.core.views import outdate, rooted
from gradatim.func.arguments import ARRAYS
from gradatim.ops.joining import stack


def stop_gradient(tree: Any) -> Any:
    """Return `tree` with the same values, through which no derivative passes."""
    return trees.map(lambda x: detach(as_tensor(x)) if isinstance(x, ARRAYS) else x, tree)


def functional_call(
    module: Any,
    params: Mapping[str, Any] | Iterable[Any],
    /,
    *args: Any,
    method: str | Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Return `module(*args, **kwargs)`, with `params` in place of the parameters of those names.

    They may name buffers too, if the call only reads those, and may come in several dicts.
    `method` is another method to call: its name, or a function that takes the module first.

    >>> layer = gd.nn.Linear(1, 1)
    >>> gd.func.functional_call(layer, {"weight": [[2.0]]}, [3.0], method="forward").tolist()
    [6.0]
    """
    call = module if method is None else _bound(module, method)
    parts: Iterable[Any] = [params] if isinstance(params, Mapping) else params
    pairs: list[Any] = [
        pair for x in parts for pair in (x.items() if isinstance(x, Mapping) else [x])
    ]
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
        result = call(*args, **kwargs)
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


def _bound(module: Any, method: str | Callable[..., Any]) -> Callable[..., Any]:
    function = getattr(module, method, None) if isinstance(method, str) else method
    if not callable(function):
        raise TypeError(f"functional_call: {type(module).__name__} has no method {method!r}.")
    is_bound = isinstance(method, str) or hasattr(method, "__self__")
    return function if is_bound else functools.partial(function, module)


def stack_module_state(modules: Iterable[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the parameters and the buffers of like modules by name, stacked on a new first axis.

    They are new leaves, for an optimiser to train and for `vmap` of `functional_call`.

    >>> params, buffers = gd.func.stack_module_state([gd.nn.Linear(2, 1) for _ in range(5)])
    >>> params["weight"].shape, buffers
    ((5, 1, 2), {})
    """
    modules = list(modules)
    if len({(type(module), getattr(module, "training", None)) for module in modules}) != 1:
        raise ValueError(
            "stack_module_state: expected one or more modules of one class, all in training or "
            "all in eval()."
        )
    return (
        _stacked([dict(module.named_parameters()) for module in modules]),
        _stacked([dict(module.named_buffers()) for module in modules]),
    )


def _stacked(states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    first, *others = [{k: (x._type, x.stop_gradient) for k, x in s.items()} for s in states]
    for index, other in enumerate(others, 1):
        if names := [name for name in first | other if first.get(name) != other.get(name)]:
            raise ValueError(
                f"stack_module_state: modules 0 and {index} differ in {', '.join(names)}. They "
                "need the same names, shapes, dtypes and stop_gradient."
            )
    return {
        name: to_tensor(stack([state[name].detach() for state in states]), stop_gradient=frozen)
        for name, (_, frozen) in first.items()
    }


def _swap(parameter: Tensor, new: Tensor) -> None:
    if parameter._home:
        parameter._home.before_write(parameter)
    outdate(parameter)
    parameter._value, parameter._step = new._value, new._step
