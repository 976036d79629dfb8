"""What a function assumes of its inputs' sizes. A model checks that, as ONNX would just clip."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.autodiff.sizing import SQUEEZE
from gradatim.export.writer import Writer
from gradatim.ir import Node
from gradatim.ir.bodies import with_nested, with_operator_bodies
from gradatim.ir.sizes import Size, certainly_at_least, symbolic


def requirements(recorded: Sequence[Node]) -> list[Size]:
    """Return the formulas that must not be negative. Simplification would lose some of them."""
    nodes = with_operator_bodies(recorded)
    sizes = dict.fromkeys(size for node in with_nested(nodes) for size in _assumed(node))
    return [size for size in sizes if symbolic(size) and not certainly_at_least(size, 0)]


def _assumed(node: Node) -> Iterator[Any]:
    yield from node.shape
    if node.op.name == SQUEEZE:
        # This is negative only for a size of one, which `squeeze` would have dropped.
        yield from (size * (size - 2) for size in node.shape)
    elif node.op is p.fit:
        for a, b in zip(node.shape, node.args[0].shape, strict=True):
            yield from (a - b, b - a)
    elif node.op.name in ("max_p", "min_p"):
        yield from (node.args[0].shape[axis] - 1 for axis in node.params["axes"])
    elif node.op is p.slice_ or node.op is p.pad:
        shape = node.shape if node.op is p.pad else node.args[0].shape
        for (start, count, step), size in zip(node.params["window"], shape, strict=True):
            low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
            yield from (low, size - 1 - high)


def checked(writer: Writer, value: str, required: Sequence[Size]) -> str:
    """Return `value`, by way of a node that fails unless the `required` formulas hold."""
    if not required:
        return value
    shortfall = writer("Neg", writer("ReduceMin", writer.sizes([*required, 0]), keepdims=1))
    note = "requires " + " and ".join(f"{size} >= 0" for size in required[:8])
    zero = writer("Gather", writer.constant([0]), shortfall, note=note)
    # Adding it to the shape would do too, but onnxruntime 1.20 gets that wrong for a scalar.
    return writer("Squeeze", writer("Unsqueeze", value, zero), writer.constant([0]))
