"""`gd.print`: output that comes when a function runs, and not when it is recorded.

A graph has no side effects, so each print is a callback that takes a *token* and gives the next.
The token is state that the function writes to: loops carry it, branches pass it on, and a compiled
function must compute it. That orders the prints, and keeps them from being dropped.

A token is three integers: the run, the example under `vmap`, and the number of prints so far. So a
step that is computed again, as for a derivative, is known by its count, and prints nothing.
"""

from __future__ import annotations

import builtins
import functools
import itertools
from typing import Any

import numpy as np

from gradatim.core.context import Setting, no_grad, recorder, user_line
from gradatim.core.conversion import as_tensor
from gradatim.core.dispatch import remember
from gradatim.core.recorder import Recorder
from gradatim.core.tensor import Tensor, wrap
from gradatim.func.callbacks import callback
from gradatim.func.subtrace import Subtrace
from gradatim.ir import Array, array_type
from gradatim.ir.sizes import Size
from gradatim.ops.creation import arange, asarray
from gradatim.ops.joining import stack
from gradatim.ops.manipulation import broadcast_arrays
from gradatim.tracing.trace import Trace
from gradatim.tracing.trees import Structure, flatten

_TOKEN = array_type((3,), np.dtype(np.int64))
_MOST_RUNS = 16
#: Spreads the numbers of examples apart, so that those of nested `vmap`s differ.
_STRIDE = 1_000_000_007

_runs = itertools.count()
#: For each recent run, how many prints each example has made.
_printed: dict[int, dict[int, int]] = {}
#: Where a compiled function writes its last token.
_last = wrap(np.zeros(_TOKEN.shape, _TOKEN.dtype), _TOKEN)


def print(*values: Any) -> None:
    """Print `values` each time that this line runs, also compiled, in loops and in branches.

    Tensors show as NumPy's arrays do. Under `vmap` there is a line for each example.

    >>> step = gd.jit(lambda x: gd.print("x is", x))
    >>> _ = step(1.5), step(2.5)
    x is 1.5
    x is 2.5
    """
    leaves, structure = flatten(values)
    known = {at: x for at, x in enumerate(leaves) if not isinstance(x, Tensor | np.ndarray | Size)}
    unknown = [x for at, x in enumerate(leaves) if at not in known]
    current = recorder.get()
    if current is None:
        _show(structure, known, [x.numpy() if isinstance(x, Tensor) else x for x in unknown])
        return
    token = _token_of(current)
    with no_grad():
        arrays = [asarray(x) if isinstance(x, Size) else x for x in unknown]
        line = functools.partial(_show_once, structure, known)
        token.copy_(callback(line, token, token, *arrays))


def _show(structure: Structure, known: dict[int, Any], arrays: Any) -> None:
    rest = iter(arrays)
    leaves = [known[at] if at in known else next(rest)[()] for at in range(structure.num_leaves)]
    values: Any = structure.unflatten(leaves)
    # Inside a list, a number then shows as 0.5, and not as np.float64(0.5).
    with np.printoptions(legacy="1.25"):
        builtins.print(*values, flush=True)


def _show_once(structure: Structure, known: dict[int, Any], token: Array, *arrays: Array) -> Array:
    run, example, count = token.tolist()
    counts = _printed.get(run) or remember(_printed, run, {}, _MOST_RUNS)
    if count >= counts.get(example, 0):
        counts[example] = count + 1
        _show(structure, known, arrays)
    return np.array([run, example, count + 1])


def _first_token(*_: object) -> Array:
    return np.array([next(_runs), 0, 0], _TOKEN.dtype)


def _token_of(trace: Recorder) -> Tensor:
    """Return the tensor that the prints in `trace` advance. It may belong to the surroundings."""
    if not isinstance(trace, Trace) or (isinstance(trace, Subtrace) and not trace.may_write):
        raise TypeError(
            f"{user_line()}: gd.print can't be used in {trace}, which is recorded for another "
            "purpose than to run where it stands. Print its arguments or its result outside."
        )
    if trace.token is None:
        trace.token = _inner_token(trace) if isinstance(trace, Subtrace) else _outer_token(trace)
    return trace.token


def _outer_token(trace: Trace) -> Tensor:
    with Setting(recorder, trace), no_grad():
        return _last._local().copy_(trace.supplied(_first_token, _TOKEN))


def _inner_token(trace: Subtrace) -> Tensor:
    with trace.outside():
        parent = recorder.get()
        token = _token_of(parent)._local() if parent else as_tensor(_first_token())
        if trace.size is None:
            return token
        run, example, count = token
        examples = example * _STRIDE + arange(trace.size) + 1
        each = stack(broadcast_arrays(run, examples, count), axis=1)
    return trace.take(each, tracked=False, batched=True)[1]


def join(tokens: Tensor) -> None:
    """Go on after a `vmap`, whose examples have come to these `tokens`."""
    if (current := recorder.get()) and tokens.shape[0] != 0:
        token = _token_of(current)
        with no_grad():
            token[2] = tokens[:, 2].max()
