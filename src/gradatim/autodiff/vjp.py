"""The generated backward function of a graph."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from gradatim import primitives as p
from gradatim.autodiff.transpose import Cotangent, pull_back
from gradatim.ir import BOOL, INPUT, Graph, Node, array_type, placeholder, rebuild, toposort


class Kind(enum.IntEnum):
    """How a cotangent is given. The number is how many arrays that takes."""

    ZERO = 0
    DENSE = 1
    MASKED = 2


@dataclass(frozen=True)
class Vjp:
    """A backward function.

    `graph` takes the values in `reads` (positions among the forward inputs, followed by the
    forward outputs), then the cotangents. It gives a cotangent for each forward input, as
    `kinds` says.
    """

    graph: Graph
    reads: tuple[int, ...]
    kinds: tuple[Kind, ...]
    #: For each input, whether its cotangent holds zeros outside its mask.
    padded: tuple[bool, ...]


def generate_vjp(
    forward: Graph, wanted: Sequence[bool], given: Sequence[Kind], kept: Sequence[int] | None = None
) -> Vjp:
    """Return the backward function for the `wanted` inputs, from cotangents of the kinds `given`.

    It reads only forward inputs and outputs, and recomputes what lies between them, so that
    nothing it reads is a constant at the next order. If only the values `kept` are at hand, it
    takes zeros for the others: dense cotangents don't need them, so masks hide all that they give.
    """
    seeds = [_seed(output, kind) for output, kind in zip(forward.outputs, given, strict=True)]
    sources = [node for node, want in zip(forward.inputs, wanted, strict=True) if want]
    found = dict(zip(sources, pull_back(forward.outputs, seeds, sources), strict=True))
    cotangents = [found.get(node) for node in forward.inputs]

    positions = {node: index for index, node in enumerate(forward.inputs)}
    for index, output in enumerate(forward.outputs, len(forward.inputs)):
        if output.args and output.type.inexact and output.op.differentiable:
            positions.setdefault(output, index)
    saved = {
        node: placeholder(node.type) if kept is None or index in kept else p.full(node.type, 0)
        for node, index in positions.items()
    }
    results = rebuild(_arrays(cotangents), known=dict(saved))
    used = set(toposort(results))
    reads = [node for node in positions if saved[node].op is INPUT and saved[node] in used]
    return Vjp(
        Graph((*[saved[node] for node in reads], *_arrays(seeds)), tuple(results)),
        tuple(positions[node] for node in reads),
        tuple(Kind(len(_arrays([cotangent]))) for cotangent in cotangents),
        tuple(bool(cotangent and cotangent.padded) for cotangent in cotangents),
    )


def _seed(output: Node, kind: Kind) -> Cotangent | None:
    if kind == Kind.ZERO:
        return None
    mask = placeholder(array_type(output.shape, BOOL)) if kind == Kind.MASKED else None
    return Cotangent(placeholder(output.type), mask)


def _arrays(cotangents: Sequence[Cotangent | None]) -> list[Node]:
    return [node for c in cotangents if c for node in (c.value, c.mask) if node]
