"""How a saved program's fetches depend on each other and on its parameters.

A listing has lost its cuts and has merged equal values, so it can't be differentiated. The history
is a second graph, which keeps both.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.custom import CUSTOM
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor
from gradatim.eager.opacity import shows_more_than_the_graph
from gradatim.eager.walk import Walk
from gradatim.ir import Function, Graph, Node, placeholder, rebuild, toposort
from gradatim.static.contents import Contents
from gradatim.static.recording import TRANSFORMED, Recording
from gradatim.static.tangents import expand


class Entry(NamedTuple):
    """One value of a variable. The variables are numbered: the parameters, then the fetches."""

    variable: int
    node: Node
    #: The variables that it depends on, which have earlier entries.
    parents: Sequence[int]


def history_of(recording: Recording, fetches: Sequence[Tensor]) -> list[Entry]:
    """Return the entries for the `fetches` whose derivatives need none of the user's Python."""
    steps = [outsider.step for outsider in recording.outsiders if outsider.tensor is not None]
    numbers = {step: number for number, step in enumerate(steps) if step}
    locals_ = [recording.local(fetch) for fetch in fetches]
    for number, fetch in enumerate(locals_, len(steps)):
        if fetch._step:
            numbers.setdefault(fetch._step, number)
    entries = []
    for step in sorted(numbers, key=lambda step: step.serial):
        walk, number = Walk([step], numbers), numbers[step]
        if number >= len(steps) and not shows_more_than_the_graph(walk, recording):
            parents = [numbers[target] for target in walk.targets if target is not step]
            entries.append(Entry(number, locals_[number - len(steps)]._value, parents))
    read = set(toposort(entry.node for entry in entries))
    versions = [
        Entry(number, node, ())
        for number, step in enumerate(steps)
        for node in (recording.nodes_of(step) if step else ())
        if node in read
    ]
    entries = _in_primitives(versions + entries)
    return [e for e in entries if all(node.op is not CUSTOM for node in toposort([e.node]))]


def _in_primitives(entries: Sequence[Entry]) -> list[Entry]:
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
    entries: Sequence[Entry],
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
    contents.spelling = replace(spelling, forms=forms).frozen()
