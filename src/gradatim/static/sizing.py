"""Settle the sizes of a static program that no feed gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradatim import primitives as p
from gradatim.autodiff.sizing import Sizing
from gradatim.ir import Node
from gradatim.ir.bodies import with_operator_bodies
from gradatim.ir.sizes import Size, Symbol, guards_in_force, substitute, symbols
from gradatim.static.tangents import without_tangents

# A prime, so that it is unlikely to line up with a size that the user wrote.
_EXAMPLE_SIZE = 1_000_003


def settled(
    outputs: Sequence[Node], known: Mapping[Symbol, int]
) -> tuple[dict[Symbol, int], set[Symbol]]:
    """Return the sizes that `known` implies, and the symbols of `outputs` that remain unknown.

    A feed that a run leaves out, such as a tangent after `transpose`, still has sizes.
    """
    nodes = with_operator_bodies(outputs)
    fits = [zip(n.shape, n.args[0].shape, strict=True) for n in nodes if n.op is p.fit]
    equalities = [pair for fit in fits for a, b in fit for pair in ((a, b), (b, a))]
    sizes, count = dict(known), -1
    while count < len(sizes):
        count = len(sizes)
        for size, other in equalities:
            symbol = size.lone_symbol() if isinstance(size, Size) else None
            if symbol and sizes.keys() >= set(symbols(other)):
                sizes.setdefault(symbol, substitute(other, sizes))
    read = {symbol for node in nodes for symbol in symbols((node.shape, *node.params.values()))}
    return sizes, read - sizes.keys()


def example_of(outputs: Sequence[Node]) -> Sequence[Node]:
    """Return `outputs` as the planner takes them, for a question about their structure alone."""
    if guards_in_force.get():
        # The sizes have examples of their own.
        return outputs
    sizes, unknown = settled(outputs, {})
    while unknown:
        sizes, unknown = settled(outputs, sizes | {min(unknown): _EXAMPLE_SIZE})
    return without_tangents(Sizing(sizes)(outputs) if sizes else outputs)
