"""From operators to primitives, and back."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence

from gradatim import primitives as p
from gradatim.ir import Function, Node
from gradatim.ops.methods import OPERATORS
from gradatim.prim.counterparts import as_operators
from gradatim.static.program import Program, checked_program, guarded


def orig2prim(
    program: Program | None = None,
    blacklist: Iterable[str] = (),
    whitelist: Iterable[str] | None = None,
) -> None:
    """Replace the operators of `program`, or of the guarded one, by their primitives.

    With a `whitelist`, only those that it names. Those in `blacklist` stay in any case.
    """
    program = _chosen("orig2prim", program)
    recorded = [n.op.name for n in program._recording.values if isinstance(n.op, Function)]
    known = {*OPERATORS, "getitem", "setitem", *recorded, *[op.type for op in program.ops]}
    known -= p.BY_NAME.keys()
    kept = _names("orig2prim: blacklist", blacklist, known, "operator")
    allowed = known
    if whitelist is not None:
        allowed = _names("orig2prim: whitelist", whitelist, known, "operator")

    def decomposed(node: Node, args: list[Node]) -> Sequence[Node] | None:
        if isinstance(node.op, Function) and node.op.name in allowed and node.op.name not in kept:
            return node.op.graph.apply(args)
        return None

    program._spelling = program._spelled().rewritten(decomposed)


def prim2orig(program: Program | None = None, blacklist: Iterable[str] = ()) -> None:
    """Replace the primitives of `program`, or of the guarded one, by Array API operators.

    Those in `blacklist` stay.
    """
    program = _chosen("prim2orig", program)
    kept = _names("prim2orig: blacklist", blacklist, p.BY_NAME, "primitive")

    def composed(node: Node, args: list[Node]) -> Sequence[Node] | None:
        if isinstance(node.op, p.Primitive) and node.op.name not in kept:
            return [as_operators(node, args)]
        return None

    program._spelling = program._spelled().rewritten(composed).frozen()


def _chosen(caller: str, program: Program | None) -> Program:
    return guarded(caller) if program is None else checked_program(caller, program)


def _names(what: str, given: Iterable[str], known: Collection[str], kind: str) -> set[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        # Any operator may have a VJP, which is an operator with a VJP in turn.
        stem = str(name)
        while kind == "operator" and stem not in known and stem.endswith("_grad"):
            stem = stem.removesuffix("_grad")
        if stem not in known:
            close = difflib.get_close_matches(stem, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else "Use the names in program.ops."
            raise ValueError(f"{what}: there is no {kind} {name!r}. {hint}")
    return set(names)
