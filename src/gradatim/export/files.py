"""`to_onnx`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gradatim.core.atomic import write_whole
from gradatim.export.recording import record
from gradatim.extras import import_extra
from gradatim.ir.sizes import UnknownSize


def to_onnx(
    fn: Callable[..., Any],
    example_args: Any,
    path: str | os.PathLike[str],
    fixed_argnums: int | Sequence[int] = (),
) -> None:
    """Write `fn`, with the derivatives that it takes, as an ONNX model.

    `example_args` is a tuple of its arguments. Arrays and floats become inputs, and axis 0 of each
    array may have any size, except in the arguments at `fixed_argnums`. Other tensors that `fn`
    reaches are stored with their present values. If it fails, what was at `path` is still there.
    """
    import_extra("onnx", "to_onnx")
    from gradatim.export.model import model_of

    if not callable(fn):
        raise TypeError(f"to_onnx: expected a function, got {type(fn).__name__}.")
    args = example_args if isinstance(example_args, tuple | list) else (example_args,)
    fixed = (fixed_argnums,) if isinstance(fixed_argnums, int) else tuple(fixed_argnums)
    if not all(-len(args) <= position < len(args) for position in fixed):
        raise ValueError(f"to_onnx: fixed_argnums is {fixed}, but there are {len(args)} arguments.")
    try:
        model = model_of(record(fn, args, {position % len(args) for position in fixed}))
    except UnknownSize as error:
        raise TypeError(
            "to_onnx: axis 0 of each array may have any size, but the function needs a number for "
            "one. Write x.shape[0] in place of len(x), or name the argument in fixed_argnums."
        ) from error
    write_whole(Path(path), model.SerializeToString())
