"""Run a graph as native code, and on NumPy whatever has none."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from gradatim.backends.compiled import Compiled, on_numpy
from gradatim.backends.numpy import Runner
from gradatim.compiler.instructions import obstacle
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.runtime.permission import may_run_generated_code
from gradatim.ir import CONSTANT, Array, Graph, Node, placeholder, rebuild, toposort


def compile_native(graph: Graph, strict: bool = False) -> Compiled:
    """Compile `graph`. With `strict`, work on rows that has no native code raises."""
    if not may_run_generated_code():
        return Compiled(on_numpy(graph), ["Everything runs on NumPy: executable memory is denied."])
    nodes = toposort(graph.outputs)
    obstacles = {node: why for node in nodes if node.args and (why := obstacle(node))}
    if not obstacles and not any(map(obstacle, graph.outputs)):
        program = NativeProgram(graph)
        return Compiled(program, program.report)

    segments, report, row_counts = [], [], set()
    for on_host, reads, makes, part in cut_in_turns(graph, nodes, obstacles):
        run: Runner
        if on_host:
            run = on_numpy(part)
        else:
            run = program = NativeProgram(part)
            report += program.report
            row_counts |= program.row_counts
        segments.append((run, reads, makes))
    lines = {
        n: f"{n.op.name} ({n.type}) runs on NumPy, because {why}" for n, why in obstacles.items()
    }
    for node, line in lines.items():
        sizes = {size for value in (node, *node.args) for size in value.shape if size > 1}
        if strict and sizes and (sizes & row_counts or not row_counts):
            raise RuntimeError(f"{line}. Rewrite that part, or compile without strict=True.")
    report += [line + f" ({n} times)" * (n > 1) for line, n in Counter(lines.values()).items()]
    return Compiled(in_turn(graph, segments), report)


def in_turn(graph: Graph, segments: Sequence[tuple[Runner, list[Node], list[Node]]]) -> Runner:
    """Return a runner for `graph` from its parts, each with the nodes that it reads and makes."""

    def run_segments(*arrays: Array) -> list[Array]:
        values = dict(zip(graph.inputs, arrays, strict=True))
        for run, reads, makes in segments:
            values.update(zip(makes, run(*[values[node] for node in reads]), strict=True))
        return [values[node] for node in graph.outputs]

    return run_segments


def cut_in_turns(
    graph: Graph, nodes: Sequence[Node], obstacles: dict[Node, str]
) -> list[tuple[bool, list[Node], list[Node], Graph]]:
    """Cut the graph into parts that take turns: even ones are native, and odd ones are not."""
    turn: dict[Node, int] = {}
    for node in nodes:
        if node.args:
            ready = max(turn.get(arg, 0) for arg in node.args)
            turn[node] = ready + (ready % 2 != (node in obstacles))
    # Native work waits for its first reader, so that it stays in one piece.
    last = max(turn.values(), default=0) + 1 | 1
    needed: dict[Node, int] = {}
    for node in reversed(turn):
        if node not in obstacles:
            turn[node] = needed.get(node, last) // 2 * 2
        for arg in node.args:
            needed[arg] = min(needed.get(arg, last), turn[node])
    shared = [arg for node in turn for arg in node.args if turn.get(arg, turn[node]) != turn[node]]
    makes: dict[int, list[Node]] = defaultdict(list)
    for node in dict.fromkeys([*shared, *graph.outputs]):
        makes[turn.get(node, last)].append(node)
    members: dict[int, list[Node]] = defaultdict(list)
    for node, index in turn.items():
        members[index].append(node)
    parts = []
    for index, made in sorted(makes.items()):
        used = [*made, *[arg for node in members[index] for arg in node.args]]
        earlier = [node for node in used if node.op is not CONSTANT and turn.get(node) != index]
        inputs = {node: placeholder(node.type) for node in earlier}
        part = Graph(tuple(inputs.values()), tuple(rebuild(made, known=dict(inputs))))
        parts.append((index % 2 == 1, list(inputs), made, part))
    return parts
