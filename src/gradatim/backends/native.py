"""Run a graph as native code, and on NumPy whatever has none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from textwrap import indent

from gradatim import primitives as p
from gradatim.backends.chaining import chained
from gradatim.backends.compiled import NumpyProgram
from gradatim.backends.counted import CountedLoop
from gradatim.backends.numpy import Runner
from gradatim.compiler.lowerings import obstacle
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.rewrite.checkpoints import with_checkpoints
from gradatim.compiler.rewrite.complex_pairs import has_real_form, in_pairs
from gradatim.compiler.rewrite.control import hoist_invariants
from gradatim.compiler.rewrite.writes import split_written_arrays
from gradatim.compiler.run.permission import may_run_generated_code
from gradatim.compiler.schedule.segments import Segment, cut_in_segments
from gradatim.control.passes import optimise
from gradatim.ir import Graph, Node, toposort
from gradatim.ir.graph import PICK
from gradatim.ir.size_guards import Values


def native_program(graph: Graph, strict: bool = False) -> SegmentedProgram | NumpyProgram:
    """Compile `graph`. With `strict`, work on rows that has no native code raises."""
    graph = optimise(graph)
    if not may_run_generated_code():
        return NumpyProgram(
            split_written_arrays(graph), "Everything runs on NumPy: executable memory is denied."
        )
    graph = _COUNTED_LOOP.introduced(with_checkpoints(graph))
    return SegmentedProgram(Graph(graph.inputs, tuple(hoist_invariants(graph.outputs))), strict)


_COUNTED_LOOP = CountedLoop(native_program)


class SegmentedProgram:
    """Native programs, with calls of NumPy between them. Printing it gives the whole schedule."""

    def __init__(self, graph: Graph, strict: bool = False) -> None:
        self.paired = in_pairs(split_written_arrays(graph), everywhere=strict)
        graph = self.paired.graph
        nodes = toposort(graph.outputs)
        obstacles = {node: why for node in nodes if node.args and (why := _obstacle(node))}
        obstacles |= {n: "" for n in nodes if n.op is PICK and n.args[0] in obstacles}
        self._is_whole = not obstacles and not any(map(obstacle, graph.outputs))
        self.segments = (
            [Segment(False, list(graph.inputs), list(graph.outputs), graph)]
            if self._is_whole
            else cut_in_segments(graph, nodes, obstacles, recompute=True)
        )
        of_bodies: list[str] = []

        def compile(body: Graph) -> Runner:
            program = native_program(body, strict)
            of_bodies.extend(f"in a body: {line}" for line in program.report)
            return program.bind({})

        self.programs = [
            NumpyProgram(segment.graph, compile=compile)
            if segment.on_host
            else NativeProgram(segment.graph)
            for segment in self.segments
        ]
        self.report = [*self._report(obstacles, strict), *dict.fromkeys(of_bodies)]

    def _report(self, obstacles: Mapping[Node, str], strict: bool) -> list[str]:
        native = [program for program in self.programs if isinstance(program, NativeProgram)]
        lines = {
            n: f"{n.op.name} ({n.type}) runs on NumPy, because {why}"
            for n, why in obstacles.items()
            if n.op is not PICK and not isinstance(n.op, p.HigherOrder)
        }
        row_counts = {rows for program in native for rows in program.row_counts}
        for node, line in lines.items() if strict else ():
            sizes = {size for value in (node, *node.args) for size in value.shape if size > 1}
            if sizes and (sizes & row_counts or not row_counts):
                raise RuntimeError(f"{line}. Rewrite that part, or compile without strict=True.")
        report = [line for program in native for line in program.schedule.summary()]
        if any(node.op is _COUNTED_LOOP for node in obstacles):
            report.append("native: the reverse of a while_loop, once its steps are counted")
        counts = Counter(lines.values()) + Counter(
            f"{n.op.name} runs from Python, with its bodies compiled, because {why}"
            for n, why in obstacles.items()
            if isinstance(n.op, p.ControlFlow)
        )
        return report + [line + f" ({n} times)" * (n > 1) for line, n in counts.items()]

    def bind(self, values: Values) -> Runner:
        return self.joined([program.bind(values) for program in self.programs])

    def joined(self, runners: Sequence[Runner]) -> Runner:
        """Return the runner for the whole, given one for each segment."""
        if self._is_whole:
            return self.paired.around(runners[0])
        pairs = zip(runners, self.segments, strict=True)
        steps = [(run, segment.reads, segment.makes) for run, segment in pairs]
        return self.paired.around(chained(self.paired.graph, steps))

    def __str__(self) -> str:
        lines = []
        for segment, program in zip(self.segments, self.programs, strict=True):
            lines += ["host call:" if segment.on_host else "native:", indent(str(program), "  ")]
        return "\n".join(lines)


def _obstacle(node: Node) -> str | None:
    why = obstacle(node)
    return "its complex values are cheaper to keep whole" if why and has_real_form(node) else why
