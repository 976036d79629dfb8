"""From operators to primitives, and back."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence

from gradatim import primitives as p
from gradatim.control.callbacks import CALLBACK
from gradatim.control.failures import FAIL_IF
from gradatim.ir import Function, Node, toposort
from gradatim.ops.methods import OPERATORS
from gradatim.prim.counterparts import as_operators
from gradatim.static.contents import Contents
from gradatim.static.program import Program, contents_of, guarded


def orig2prim(
    program: Program | None = None,
    blacklist: Iterable[str] = (),
    whitelist: Iterable[str] | None = None,
) -> None:
    """Replace the operators of `program`, or of the guarded one, by their primitives.

    With a `whitelist`, only those that it names. Those in `blacklist` stay in any case.
    """
    contents = _chosen("orig2prim", program)
    nodes = [*contents.recording.values, *toposort(contents.graph().outputs)]
    recorded = [node.op.name for node in nodes if isinstance(node.op, Function)]
    known = {*OPERATORS, "getitem", "setitem", *recorded}
    known -= p.BY_NAME.keys()
    kept = _names("orig2prim: blacklist", blacklist, known, "operator")
    allowed = known
    if whitelist is not None:
        allowed = _names("orig2prim: whitelist", whitelist, known, "operator")

    def decomposed(node: Node, args: list[Node]) -> Sequence[Node] | None:
        if isinstance(node.op, Function) and node.op.name in allowed and node.op.name not in kept:
            return node.op.graph.apply(args)
        return None

    contents.spelling = contents.spelled().rewritten(decomposed)


def prim2orig(program: Program | None = None, blacklist: Iterable[str] = ()) -> None:
    """Replace the primitives of `program`, or of the guarded one, by Array API operators.

    Those in `blacklist` stay.
    """
    contents = _chosen("prim2orig", program)
    kept = _names("prim2orig: blacklist", blacklist, p.BY_NAME, "primitive")

    def composed(node: Node, args: list[Node]) -> Sequence[Node] | None:
        if isinstance(node.op, p.Primitive) and node.op.name not in kept and not _is_control(node):
            return as_operators(node, args)
        return None

    contents.spelling = contents.spelled().rewritten(composed).frozen()


def _is_control(node: Node) -> bool:
    """Whether it is a loop, a branch, a callback or a check, which the Array API lacks."""
    return isinstance(node.op, p.HigherOrder) or node.op in (CALLBACK, FAIL_IF)


def _chosen(caller: str, program: Program | None) -> Contents:
    return guarded(caller) if program is None else contents_of(caller, program)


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
