"""From a trace to a compiled program. Traces that record the same operations share one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.autodiff.planner import lower
from gradatim.backends.compiled import Compiled
from gradatim.backends.specialising import sizes_in, tell_apart
from gradatim.core.conversion import origin
from gradatim.core.dispatch import picker, remember
from gradatim.ir import INPUT, Array, Graph, Node, placeholder, rebuild, toposort
from gradatim.ir.collector import uncollected
from gradatim.ir.fingerprints import fingerprint
from gradatim.ir.locks import cached_property
from gradatim.ir.size_guards import free_symbols

_MOST_PLANS = 16


class Plan:
    """`outputs` in primitives, with their gradients worked out.

    Where its sizes are symbols, it takes a value for each of `carriers` after those of `inputs`.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        inputs: Sequence[Node],
        compile: Callable[[Graph], Compiled],
        backward: bool = False,
        carriers: Sequence[Node] = (),
    ) -> None:
        self._compile = compile
        if carriers:
            shapes = {node.type.shape for node in toposort(outputs)}
            tell_apart({size for shape in shapes for size in shape})
        lowered, self.notes = lower(outputs)
        #: For each gradient that is zero outside a mask, the place of the mask among the outputs.
        self.masks: dict[int, int] = {}
        #: The gradients that are symbolic zeros: any other would be computed from the seed.
        self.zeros = {i for i, y in enumerate(lowered) if backward and p.uniform_value(y) == 0}
        for index, output in enumerate(list(lowered) if backward else ()):
            if output.op is p.where and p.uniform_value(output.args[2]) == 0:
                self.masks[index] = len(lowered)
                lowered.append(output.args[0])
        used = sorted((n for n in toposort(lowered) if n.op is INPUT), key=lambda n: n.serial)
        if carriers:
            axes = {size for node in used for size in node.shape}
            read = free_symbols(sizes_in(toposort(lowered)))
            used += [
                x for x in carriers if x.shape[0] not in axes and free_symbols(x.shape) <= read
            ]
        self.graph = Graph(tuple(used), tuple(lowered))
        positions = {node: index for index, node in enumerate([*inputs, *carriers])}
        #: From a value for each of `inputs` to those that the graph takes.
        self.used = picker([positions[node] for node in used])

    def for_arrays(self, arrays: Sequence[Array]) -> Plan:
        """Return the plan that runs on these values of the inputs."""
        return self

    @cached_property
    def compiled(self) -> Compiled:
        return uncollected(lambda: self._compile(self.graph))


class _Known(NamedTuple):
    plan: Plan
    #: The bytes of each constant, or `None` where it has become an input.
    constants: list[bytes | None]


class Plans:
    """The plans of one function."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}
        #: Whether the function keeps being traced, so that constants which differ become inputs.
        self.unsettled = False

    def get(
        self, outputs: Sequence[Node], inputs: Sequence[Node], compile: Callable[[Graph], Compiled]
    ) -> tuple[Plan, list[Array]]:
        """Return a plan, and the values that it takes after those of `inputs`."""
        structure, constants = fingerprint(outputs, inputs)
        values: list[bytes | None] = [node.params["value"].tobytes() for node in constants]
        known = self._known.get(structure)
        if known and self.unsettled:
            # The derivatives of x ** 2 at 0 need to know the exponent.
            powers = [node for node in toposort(outputs) if node.op.name == "pow"]
            exponents = {origin(exponent) for node in powers for exponent in node.args[1:]}
            values = [
                new if new == old or node in exponents else None
                for new, old, node in zip(values, known.constants, constants, strict=True)
            ]
        lifted = [node for node, value in zip(constants, values, strict=True) if value is None]
        if known is None or known.constants != values:
            added = {node: placeholder(node.type) for node in lifted}
            outputs = rebuild(outputs, known=dict(added)) if added else outputs
            known = _Known(Plan(outputs, [*inputs, *added.values()], compile), values)
            remember(self._known, structure, known, _MOST_PLANS)
        return known.plan, [node.params["value"] for node in lifted]
