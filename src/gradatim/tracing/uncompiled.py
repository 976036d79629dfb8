"""Run a compiled function's Python as it stands: inside another trace, or where none will do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.core.conversion import as_tensor
from gradatim.guards.places import CONTENTS, put
from gradatim.guards.watcher import current_watcher
from gradatim.tracing.arguments import ARRAYS, FLOATS, Copies, parts_of
from gradatim.tracing.trees import flatten


def run_uncompiled(
    function: Callable[..., Any],
    leaves: Sequence[Any],
    nest: Callable[[Sequence[Any]], Any],
    arguments: Any,
) -> Any:
    """Call `function` with tensors for the arrays among `arguments`, and pass its writes on."""
    tensors = {id(leaf): as_tensor(leaf) for leaf in leaves if isinstance(leaf, np.ndarray)}
    if not tensors:
        return function(*arguments[0], **arguments[1])
    stand_ins = [tensors.get(id(leaf), leaf) for leaf in leaves]
    copies = Copies(nest(stand_ins), stand_ins, leaves)
    returned = function(*copies.tree[0], **copies.tree[1])
    for position, tensor in copies.written_arrays().items():
        home = tensor._home
        np.copyto(leaves[position], home.concrete(tensor) if home else tensor._value)
    if writes := copies.writes():
        real = dict(zip(map(id, copies.parts), parts_of(arguments), strict=True))
        for holder, key, _, after, _, _ in writes:
            if watcher := current_watcher.get():
                watcher.reads.store(real[id(holder)], key, watcher.line)
            entries = [real.get(id(x), x) for x in (after if key is CONTENTS else [after])]
            put(real[id(holder)], key, tuple(entries) if key is CONTENTS else entries[0])
    return returned


def as_tensors(returned: Any) -> Any:
    """Return a result with tensors for its arrays and floats."""
    leaves, structure = flatten(returned)
    return structure.unflatten(
        as_tensor(leaf) if isinstance(leaf, (*ARRAYS, *FLOATS)) else leaf for leaf in leaves
    )
