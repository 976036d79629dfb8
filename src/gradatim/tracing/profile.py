"""`.profile`: which of the user's lines a compiled function's time goes to."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gradatim import primitives as p, random
from gradatim.backends.choice import builder_for
from gradatim.backends.profiling import Share, seconds_for, shares
from gradatim.compiler.codegen.kernels.routines import Routine
from gradatim.core.context import Setting
from gradatim.ir import Node, origins, toposort
from gradatim.ir.bodies import bodies_in
from gradatim.ir.collector import uncollected
from gradatim.tracing.call import TracedCall

_LEAST_SHOWN = 0.005
_MOST_NAMES = 4
_NO_LINE = "(no line)"


def profile(
    trace: Callable[[], TracedCall], leaves: Sequence[Any], backend: str, strict: bool
) -> str:
    """Profile a call. `trace` makes a new trace of it, whose writes are never made."""
    lines: dict[int, str] = {}
    build = builder_for(backend, strict)
    with random.rewinding():
        with Setting(origins.lines, lines):
            call = trace()
            graph = call.executable.graph
            program = build and uncollected(lambda: build(graph))
        arrays = call.first_arguments(leaves)
    seconds = seconds_for(program.bind({}) if program else call.executable.compiled.run, arrays)
    title = f"A run of the compiled program takes {_time(seconds).strip()}."
    if program is None:
        return f"{title} The {backend} backend runs it as one part: use that library's profiler."
    return "\n".join([title, *_table(shares(program, arrays), lines, seconds)])


def _table(measured: Sequence[Share], lines: Mapping[int, str], seconds: float) -> Iterator[str]:
    line_of: dict[Node, str] = {}
    for node in toposort(share.node for share in measured):
        # What a pass made for no node in particular goes with the youngest value that it reads.
        nearest = max(filter(line_of.get, node.args), key=lambda arg: arg.serial, default=node)
        line_of[node] = lines.get(node.serial) or line_of.get(nearest, "")
    parts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for node, on_numpy, fraction in measured:
        names: Any = parts[line_of[node], _kind(node, on_numpy)]
        names[node.op.name.removesuffix("_p")] += fraction
    ranked = sorted(parts.items(), key=lambda part: -part[1].total())
    shown = [part for part in ranked if part[1].total() >= _LEAST_SHOWN]
    for (line, kind), names in shown:
        listed = [name for name, _ in names.most_common(_MOST_NAMES)]
        what = f"{kind} ({', '.join(listed)}{', ...' * (len(names) > _MOST_NAMES)})"
        yield f"{_cost(names.total(), seconds)}  {line or _NO_LINE}  {what}"
        path, _, number = line.rpartition(":")
        if text := line and linecache.getline(path, int(number)).strip():
            yield f"{'':22}{text}"
    if rest := [names.total() for _, names in ranked[len(shown) :]]:
        yield f"{_cost(sum(rest), seconds)}  {len(rest)} smaller parts"


def _kind(node: Node, on_numpy: bool) -> str:
    if bodies_in(node.params):
        return "control flow"
    if on_numpy:
        return "on NumPy"
    if node.op is p.contract:
        return "products"
    if isinstance(node.op, Routine):
        return "small matrices"
    if isinstance(node.op, p.Reduction):
        return "reductions"
    return "elementwise" if isinstance(node.op, p.Elementwise) else "moving data"


def _cost(fraction: float, seconds: float) -> str:
    return f"{_time(fraction * seconds)} {fraction:6.1%}"


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:8.3f} ms"
