"""Run a graph on NumPy, as one straight-line Python function."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.ir import CONSTANT, Array, Graph, Node, consumers, toposort

Runner: TypeAlias = Callable[..., Sequence[Array]]

# NumPy keeps its error state in a context variable. Calling in a copy of a context that ignores
# errors costs a tenth of what `np.errstate` does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
_MOVERS = (p.broadcast, p.reshape, p.permute, p.slice_, p.pad, p.concat)


def to_python(graph: Graph) -> Runner:
    """Return a function from the graph's inputs to a tuple of its outputs.

    Infinities and NaN are values like any other, so it doesn't warn of them.
    """
    names = {node: f"x{index}" for index, node in enumerate(graph.inputs)}
    parameters = ", ".join(names.values())
    nodes = toposort(graph.outputs, set(names))
    readers = consumers(nodes)
    results = set(graph.outputs)
    implicit = {n for n in nodes if n not in results and repeats_implicitly(n, readers[n])}
    scope: dict[str, Any] = {"asarray": np.asarray, "quiet": _QUIET.copy}
    lines: list[list[str]] = []
    last_use: dict[str, int] = {}
    for index, node in enumerate(nodes):
        if node.op is CONSTANT:
            names[node] = f"c{index}"
            scope[names[node]] = node.params["value"]
        elif node in implicit:
            names[node] = names[node.args[0]]
        else:
            names[node] = f"v{index}"
            types = [arg.type for arg in node.args]
            scope[f"f{index}"] = p.primitive_of(node).evaluator(*types, **node.params)
            args = ", ".join(names[arg] for arg in node.args)
            computes = node.op not in _MOVERS
            call = f"quiet().run(f{index}, {args})" if computes else f"f{index}({args})"
            last_use.update({names[arg]: len(lines) for arg in node.args})
            # NumPy gives a scalar, not an array, where there are no axes.
            lines.append([f"v{index} = {call if node.ndim else f'asarray({call})'}"])
    returned = [names[node] for node in graph.outputs]
    for name in last_use.keys() - returned:
        if name.startswith("v"):
            lines[last_use[name]].append(f"del {name}")
    body = [line for group in lines for line in group]
    body.append(f"return ({''.join(name + ', ' for name in returned)})")
    exec("\n    ".join([f"def run({parameters}):", *body]), scope)
    run: Runner = scope.pop("run")
    return run


def repeats_implicitly(node: Node, readers: list[Node]) -> bool:
    """Whether `node` is a broadcast that NumPy's own broadcasting makes needless."""
    return node.op is p.broadcast and all(
        isinstance(reader.op, p.Elementwise) and any(a.op is not p.broadcast for a in reader.args)
        for reader in readers
    )
