"""Run a graph as native code, and on NumPy whatever has none."""

from __future__ import annotations

from collections import Counter

from gradatim.backends.compiled import Compiled, on_numpy
from gradatim.backends.numpy import Runner
from gradatim.backends.turns import cut_in_turns, in_turn
from gradatim.compiler.codegen.instructions import obstacle
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.rewrite.complex_pairs import has_real_form, in_pairs
from gradatim.compiler.run.permission import may_run_generated_code
from gradatim.ir import Graph, Node, toposort


def compile_native(graph: Graph, strict: bool = False) -> Compiled:
    """Compile `graph`. With `strict`, work on rows that has no native code raises."""
    if not may_run_generated_code():
        return Compiled(on_numpy(graph), ["Everything runs on NumPy: executable memory is denied."])
    paired = in_pairs(graph, everywhere=strict)
    compiled = _compile_in_turns(paired.graph, strict)
    return Compiled(paired.around(compiled.run), compiled.report)


def _compile_in_turns(graph: Graph, strict: bool) -> Compiled:
    nodes = toposort(graph.outputs)
    obstacles = {node: why for node in nodes if node.args and (why := _obstacle(node))}
    if not obstacles and not any(map(obstacle, graph.outputs)):
        program = NativeProgram(graph)
        return Compiled(program, program.report)

    segments, report, row_counts = [], [], set()
    for on_host, reads, makes, part in cut_in_turns(graph, nodes, obstacles, recompute=True):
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


def _obstacle(node: Node) -> str | None:
    why = obstacle(node)
    return "its complex values are cheaper to keep whole" if why and has_real_form(node) else why
