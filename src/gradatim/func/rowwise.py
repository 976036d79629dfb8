"""The Jacobian of a recorded function, where an entry needs only a few rows of its data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from gradatim.autodiff.jacobian import Jacobian
from gradatim.core.anomalies import rejecting_kinks
from gradatim.core.dispatch import apply
from gradatim.core.tensor import Tensor
from gradatim.func.recording import Recording
from gradatim.ir import Graph, placeholder, toposort
from gradatim.ir.sizes import unguarded
from gradatim.ops.creation import arange
from gradatim.ops.joining import concat


class Rowwise:
    """Gives rows for each output of `recording`, as one block for each primal."""

    def __init__(self, recording: Recording) -> None:
        self._staged = staged = recording._staged
        self._outputs = recording.returned.outputs
        #: Each primal's node, or its type if the graph doesn't read it.
        self._key = tuple(staged.nodes.get(i, i.node.type) for i in recording._inputs)
        self.jacobians: list[Jacobian] = [
            staged._plan.jacobian(index, self._key) for index in range(len(self._outputs))
        ]

    @staticmethod
    def of(recording: Recording) -> Rowwise | None:
        """Return `None` unless all is real and of known size, and the graph shows every rule."""
        staged = recording._staged
        types = [y._type for y in recording.returned.outputs]
        types += [input.node.type for input in recording._inputs]
        if staged.opaque or any(unguarded(node.shape) for node in toposort(staged.graph.outputs)):
            return None
        plain = all(t.dtype.kind == "f" and not unguarded(t.shape) and t.size for t in types)
        return Rowwise(recording) if plain else None

    @property
    def pays(self) -> bool:
        """Whether it is much less work than a backward pass over everything for each row."""
        own = sum(
            size * cost.work
            for jacobian in self.jacobians
            for size, cost in zip(jacobian.sizes, jacobian.row_costs, strict=True)
        )
        whole = sum(jacobian.whole.work for jacobian in self.jacobians)
        return 2 * own < whole * sum(y.size for y in self._outputs)

    def blocks(self, index: int, chunk_size: int | None) -> list[Tensor]:
        """Return an output's whole Jacobian. Each block has its shape, and then a primal's."""
        sizes, y = self.jacobians[index].sizes, self._outputs[index]
        parts = []
        for part, size in enumerate(sizes):
            if chunk_size is None or chunk_size >= size:
                parts.append(self.rows(index, part))
                continue
            starts = range(0, size, chunk_size)
            parts += [self.rows(index, part, arange(i, min(i + chunk_size, size))) for i in starts]
        joined = parts[0] if len(parts) == 1 else map(concat, zip(*parts, strict=True))
        return [block.reshape(y.shape + block.shape[1:]) for block in joined]

    def rows(self, index: int, part: int, entries: Tensor | None = None) -> list[Tensor]:
        """Return the rows for `entries` of one part of an output, or for all of that part."""
        jacobian, extra = self.jacobians[index], [] if entries is None else [entries]

        def make() -> Graph:
            nodes = [placeholder(x._type) for x in extra]
            return Graph((*self._staged.graph.inputs, *nodes), tuple(jacobian.rows(part, *nodes)))

        return self._apply((index, part, self._key, *[x._type for x in extra]), make, index, extra)

    def _apply(
        self, key: Hashable, make: Callable[[], Graph], index: int, extra: Sequence[Tensor]
    ) -> list[Tensor]:
        values = self._staged._values({})
        function = self._staged._plan.function(key, make)
        results = rejecting_kinks(lambda: apply(function, [*values.values(), *extra]))
        return [self._staged.linked(result, index, values) for result in results]
