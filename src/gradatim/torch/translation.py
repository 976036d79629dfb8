"""Recorded calls as calls of our operators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import gradatim as gd
from gradatim.core.context import Setting, enable_grad, recorder
from gradatim.core.conversion import make_leaf
from gradatim.core.tensor import Tensor
from gradatim.ir import array_type, placeholder
from gradatim.ir.sizes import example
from gradatim.torch.graph import Type
from gradatim.torch.snapshots import DTYPES
from gradatim.tracing.trace import Trace

if TYPE_CHECKING:
    from gradatim.torch.calls import Gradient, TorchCall

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_problems: dict[Any, str | None] = {}


@contextlib.contextmanager
def tracing() -> Iterator[Trace]:
    trace = Trace("a PyTorch program")
    trace.has_rows = False
    with Setting(recorder, trace), enable_grad():
        yield trace


def new_input(trace: Trace, shape: Sequence[int], dtype: Any) -> Tensor:
    """Return an input of the trace. A dtype that is not PyTorch's marks Python numbers."""
    return trace.adopt(placeholder(array_type(tuple(shape), DTYPES.get(dtype, np.dtype(float)))))


def as_type(x: Tensor, type: Type) -> Tensor:
    """Return `x` in the dtype of `type`, with a history just if that needs a gradient."""
    if tuple(map(example, x.shape)) != tuple(type.shape):
        raise ValueError(f"the result has the shape {x.shape}")
    x = gd.astype(x, DTYPES[type.dtype], copy=False)
    if not type.requires_grad:
        return gd.detach(x)
    if x.stop_gradient:
        make_leaf(x := gd.detach(x))
    return x


def translated(call: TorchCall, operands: Sequence[Tensor], sizes: Sequence[Any]) -> Any:
    """Return the result of `call`, or the list of them."""
    if call.entry.promotes or call.dtype.is_floating_point:
        # Masks and indices stay what they are, unless the function is elementwise.
        operands = [
            gd.astype(x, DTYPES[call.dtype], copy=False)
            if call.entry.promotes or x.dtype.kind == "f"
            else x
            for x in operands
        ]
    args, kwargs = call.arguments(operands, sizes)
    kwargs = {_SYNONYMS.get(name, name): value for name, value in kwargs.items()}
    result = call.entry.translate(*args, **kwargs)
    results = result if call.container else [result]
    typed = [as_type(x, known.type) for x, known in zip(results, call.results, strict=True)]
    return typed if call.container else typed[0]


def check(call: TorchCall) -> str | None:
    """Return why `call` can't be translated, if so, while the user's line is still known."""
    if call.pattern not in _problems:
        if len(_problems) > 2**14:
            _problems.clear()
        try:
            with tracing() as trace:
                translated(
                    call, [new_input(trace, t.shape, t.dtype) for t in call.types], call.sizes
                )
            _problems[call.pattern] = None
        except Exception as error:
            detail = str(error).rpartition("() ")[2]
            _problems[call.pattern] = f"{call.entry.name} is not supported in this form ({detail})"
    return _problems[call.pattern]


def gradients(call: Gradient, operands: Sequence[Tensor]) -> list[Tensor]:
    """Return a gradient for each input. Which of them count as `None` is PyTorch's to say."""
    outputs, seeds, inputs = call.split(operands)
    distinct = {id(x): x for x in inputs}
    found = gd.grad(
        list(outputs),
        list(distinct.values()),
        [gd.astype(seed, y.dtype, copy=False) for y, seed in zip(outputs, seeds, strict=True)],
        retain_graph=True,
        create_graph=call.create_graph,
        allow_unused=True,
    )
    by_id = dict(zip(distinct, found, strict=True))
    return [gd.zeros(x.shape, x.dtype) if by_id[id(x)] is None else by_id[id(x)] for x in inputs]
