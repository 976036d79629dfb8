"""Run a graph as native code, and on NumPy whatever has none."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any

from gradatim import primitives as p
from gradatim.backends.binding import Schedules
from gradatim.backends.chaining import chained
from gradatim.backends.compiled import NumpyProgram
from gradatim.backends.counted import CountedLoop
from gradatim.backends.numpy import Runner
from gradatim.compiler.lowerings import obstacle, runs_in_registers
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.rewrite.checkpoints import with_stored_states
from gradatim.compiler.rewrite.complex_pairs import has_real_form, in_pairs
from gradatim.compiler.rewrite.control import hoisted
from gradatim.compiler.rewrite.fourier import with_native_transforms
from gradatim.compiler.rewrite.native_bodies import with_native_bodies
from gradatim.compiler.rewrite.tapes import with_tapes
from gradatim.compiler.rewrite.writes import split_written_arrays
from gradatim.compiler.run.permission import may_run_generated_code
from gradatim.compiler.run.tables import TapeFull
from gradatim.compiler.schedule.segments import Segment, cut_in_segments
from gradatim.control.passes import optimise, reverses
from gradatim.ir import Array, Graph, Node, toposort
from gradatim.ir.graph import PICK
from gradatim.ir.size_guards import Values


def native_program(
    graph: Graph, strict: bool = False, tapes: bool = True
) -> SegmentedProgram | NumpyProgram:
    """Compile `graph`. With `strict`, work on rows that has no native code raises.

    Without `tapes`, a native loop has one sweep, and checkpoints bound the states kept.
    """
    if not may_run_generated_code():
        reason = "Everything runs on NumPy: executable memory is denied."
        return NumpyProgram(split_written_arrays(optimise(graph)), reason)

    def in_registers(loop: Node) -> bool:
        return tapes and runs_in_registers(loop)

    graph = with_native_transforms(with_native_bodies(graph))
    # What fits in registers is only known once the invariants are out, and later passes add some.
    graph = with_stored_states(hoisted(graph), in_registers)
    return SegmentedProgram(hoisted(_COUNTED_LOOP.introduced(graph, in_registers)), strict, tapes)


_COUNTED_LOOP = CountedLoop(native_program)


class SegmentedProgram:
    """Native programs, with calls of NumPy between them. Printing it gives the whole schedule."""

    def __init__(self, graph: Graph, strict: bool = False, tapes: bool = True) -> None:
        self.paired = in_pairs(split_written_arrays(graph), everywhere=strict)
        graph = self.paired.graph
        nodes = toposort(graph.outputs)
        obstacles = {node: why for node in nodes if node.args and (why := _obstacle(node, tapes))}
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
            else NativeProgram(with_tapes(segment.graph))
            for segment in self.segments
        ]
        self._without_tapes = [
            Schedules(functools.partial(native_program, tapes=False), segment.graph)
            if not segment.on_host and reverses(toposort(segment.graph.outputs))
            else None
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
        return self.joined([program.bind(values) for program in self.programs], values)

    def joined(self, runners: Sequence[Runner], values: Values) -> Runner:
        """Return the runner for the whole, given one for each segment."""
        runners = [
            _until_full(run, other, values) if other else run
            for run, other in zip(runners, self._without_tapes, strict=True)
        ]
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


def _until_full(run: Runner, without_tapes: Schedules[Any], values: Values) -> Runner:
    """Try the tape at every call, so that the bits don't depend on the calls before."""

    def attempt(*arrays: Array) -> Sequence[Array]:
        with contextlib.suppress(TapeFull):
            return run(*arrays)
        return without_tapes.bind(values)(*arrays)

    return attempt


def _obstacle(node: Node, tapes: bool) -> str | None:
    if not tapes and reverses([node]):
        return "its states are kept in checkpoints"
    why = obstacle(node)
    return "its complex values are cheaper to keep whole" if why and has_real_form(node) else why
