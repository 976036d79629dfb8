"""From the subtrace of a body to one operation of the surroundings."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.anomalies import rejecting_kinks
from gradatim.core.context import no_grad, user_line
from gradatim.core.conversion import as_tensor, scalar_type
from gradatim.core.dispatch import Specialization, apply, remember
from gradatim.core.floats import TracedFloat
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import NUMBERS
from gradatim.func.staged import Staged
from gradatim.func.subtrace import Input, Subtrace
from gradatim.ir import DType, Node, placeholder
from gradatim.ir.bodies import body_of
from gradatim.ir.sizes import Size
from gradatim.tracing.trees import Structure

_MOST_OPERATORS = 64
_PYTHON_NUMBERS = (bool, int, float, complex, TracedFloat)

#: A later call that records the same bodies shares their derivatives and their machine code.
_operators: dict[Hashable, Specialization] = {}


class Recorded:
    """The graph of `results`, which are local to `trace`, and then of the state that it wrote."""

    def __init__(self, trace: Subtrace, results: Sequence[Tensor]) -> None:
        self.staged = staged = Staged(trace, [*results, *[local for _, local in trace.writes]])
        self._nodes = {input: placeholder(input.node.type) for input in trace.inputs.values()}
        outputs = staged.graph.apply([self._nodes[input] for input in staged.inputs])
        self.outputs = outputs[: len(results)]
        #: The new value of each tensor from outside that it wrote to.
        self.writes = dict(zip(trace.written, outputs[len(results) :], strict=True))
        #: The inputs that it reads.
        self.inputs = staged.inputs

    def node(self, input: Input) -> Node:
        return self._nodes[input]

    def require_a_graph(self) -> Recorded:
        if self.staged.opaque:
            raise TypeError(
                f"{user_line()}: a derivative inside {self.staged.trace.name} passes a hook, a "
                "PyLayer or a stop_gradient that was set afterwards, which only Python can follow. "
                "Use gd.func.custom_vjp, gd.func.custom_jvp or detach()."
            )
        return self


def run(name: str, operands: Mapping[Node, Tensor], outputs: Sequence[Node]) -> list[Tensor]:
    """Compute `outputs` as one operator, with the tensor in `operands` for each of their inputs."""
    if not outputs:
        return []
    graph = body_of(operands, outputs)
    function = _operators.get((name, graph)) or remember(
        _operators, (name, graph), Specialization(name, graph, graph.inputs), _MOST_OPERATORS
    )
    return rejecting_kinks(lambda: apply(function, list(operands.values())))


@no_grad
def write_back(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def is_weak(leaf: Any) -> bool:
    """Whether `leaf` is a Python number, which takes the dtype of what it meets."""
    return type(leaf) in _PYTHON_NUMBERS


def leaf_tensor(name: str, what: str, leaf: Any) -> Tensor:
    """Return a local tensor for a leaf. A Python number keeps all its digits."""
    if not isinstance(leaf, (*NUMBERS, Size)):
        raise TypeError(
            f"{name}: {what} must hold tensors, arrays or numbers, got {type(leaf).__name__}."
        )
    return as_tensor(leaf, _python_type(leaf) if is_weak(leaf) else None)._local()


def _python_type(leaf: Any) -> type:
    return scalar_type(leaf) if isinstance(leaf, Tensor) else type(leaf)


def dtype_of(leaf: Any, tensor: Tensor, beside: DType | None = None) -> DType:
    """Return the dtype that a leaf takes `beside` a tensor. Alone, a number takes the default."""
    if not is_weak(leaf):
        return tensor.dtype
    return dtypes.with_scalar(dtypes.bool if beside is None else beside, _python_type(leaf))


def converted(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else p.convert(node, dtype=dtype)


def place(root: str, structure: Structure, index: int) -> str:
    """Return how Python spells one leaf of a tree."""
    return str(structure.accessors()[index].codify(root))
