"""How a saved program's fetches depend on each other and on its parameters.

A listing has lost its cuts and has merged equal values, so it can't be differentiated. The history
is a second graph, which keeps both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM
from gradatim.core.conversion import fresh
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor
from gradatim.eager.opacity import shows_more_than_the_graph
from gradatim.eager.walk import Walk
from gradatim.ir import Function, Graph, Node, placeholder, rebuild, toposort
from gradatim.ir.bodies import with_nested
from gradatim.static.contents import Contents
from gradatim.static.recording import TRANSFORMED, ProgramTrace
from gradatim.static.tangents import expand


class HistoryEntry(NamedTuple):
    """One value of a variable. The variables are numbered: the parameters, then the fetches."""

    variable: int
    node: Node
    #: The variables that it depends on, which have earlier entries.
    parents: Sequence[int]


class _Unsaved(Rule):
    """The history of a loaded fetch whose derivative needs the user's Python."""

    name = "a loaded fetch whose derivative was not saved"
    consumable = False
    opaque = True

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        raise TypeError(
            "This loaded fetch was computed through a hook, a PyLayer, a custom_jvp, a solver or "
            "a later stop_gradient=True, which a file can't hold. Take its derivative before "
            "saving, or detach() it."
        )


def history_of(
    recording: ProgramTrace, fetches: Sequence[Tensor]
) -> tuple[list[HistoryEntry], dict[int, Sequence[int]]]:
    """Return the entries whose derivatives need none of the user's Python, and others' parents."""
    steps = [capture.step for capture in recording.captures if capture.tensor is not None]
    numbers = {step: number for number, step in enumerate(steps) if step}
    locals_ = [recording.local(fetch) for fetch in fetches]
    for number, fetch in enumerate(locals_, len(steps)):
        if fetch._step:
            numbers.setdefault(fetch._step, number)
    entries, parents_of = [], dict[int, Sequence[int]]()
    for step in sorted(numbers, key=lambda step: step.serial):
        walk, number = Walk([step], numbers), numbers[step]
        if number >= len(steps):
            parents = parents_of[number] = [numbers[s] for s in walk.targets if s is not step]
            if not shows_more_than_the_graph(walk, recording):
                entries.append(HistoryEntry(number, locals_[number - len(steps)]._value, parents))
    read = set(toposort(entry.node for entry in entries))
    versions = [
        HistoryEntry(number, node, ())
        for number, step in enumerate(steps)
        for node in (recording.nodes_of(step) if step else ())
        if node in read
    ]
    entries = _in_primitives(versions + entries)
    whole = {e.variable for e in entries if not _has_custom_rules(e.node)}
    unsaved: dict[int, Sequence[int]] = {}
    for number, sources in parents_of.items():
        if number not in whole or any(source in unsaved for source in sources):
            unsaved[number] = sources
    return [e for e in entries if e.variable in whole - unsaved.keys()], unsaved


def _has_custom_rules(node: Node) -> bool:
    return any(
        x.op is CUSTOM or isinstance(x.op, p.CustomCall) for x in with_nested(toposort([node]))
    )


def _in_primitives(entries: Sequence[HistoryEntry]) -> list[HistoryEntry]:
    nodes = [entry.node for entry in entries]
    marked = expand(nodes, apart=nodes)
    named = set(marked)

    def unmark(node: Node, args: list[Node]) -> Node | None:
        if node in named:
            # The call of an operator is never merged with an equal one.
            x = placeholder(node.type)
            return Function("positive", Graph((x,), (x,))).record((args[0],))[0]
        return args[0] if node.op is p.variable else None

    return [e._replace(node=n) for e, n in zip(entries, rebuild(marked, unmark), strict=True)]


def restore(
    contents: Contents,
    parameters: Sequence[Tensor],
    fetches: Sequence[Tensor],
    entries: Sequence[HistoryEntry],
    unsaved: Mapping[int, Sequence[int]],
) -> None:
    """Give a loaded program's `fetches` their history. It still runs and lists as it was saved."""
    recording, spelling = contents.recording, contents.spelled()
    variables, forms = [*parameters, *fetches], dict(spelling.forms)
    for number, node, parents in entries:
        variable = variables[number]
        if node.type is not variable._type or not node.type.inexact:
            raise ValueError(f"its history has {node.type} for a variable of {variable._type}.")
        forms[node] = forms[variable._value]
        if number >= len(parameters):
            steps = [variables[parent]._step for parent in parents]
            variable._value = node
            variable._step = Step(TRANSFORMED if steps else None, steps, None, node.type)
        if variable._step:
            recording.bind(variable._step, node)
    for number, parents in unsaved.items():
        variable, steps = variables[number], [variables[parent]._step for parent in parents]
        if number < len(parameters) or not variable._type.inexact:
            raise ValueError(f"its history has no place for a variable of {variable._type}.")
        node = fresh(variable._value)
        forms[node] = forms[variable._value]
        variable._value, variable._step = node, Step(_Unsaved(), steps, None, node.type)
        recording.bind(variable._step, node)
    contents.spelling = replace(spelling, forms=forms).frozen()
