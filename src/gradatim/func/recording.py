"""A function recorded at one point, from which its derivatives there are taken."""

from collections.abc import Callable, Sequence
from typing import Any

from gradatim.autodiff.custom import has_forward_mode
from gradatim.autodiff.rows import row_axes
from gradatim.core.context import Setting, differentiating, enable_grad
from gradatim.core.tape import next_serial
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import Returned
from gradatim.func.cotangents import check_history
from gradatim.func.staged import Staged, apply_writes
from gradatim.func.steps import Keeping, gradients, variable
from gradatim.func.subtrace import Subtrace
from gradatim.ir import dependents, toposort
from gradatim.ir.sizes import unguarded
from gradatim.ops.arithmetic import positive
from gradatim.ops.creation import zeros_like

_LONG = 4096


class Recording:
    """`function(primals)`, run once. The methods may be called often, under any transform.

    The function's writes to tensors from outside are applied at once, unless this is a `repeat`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[list[Tensor]], Any],
        primals: Sequence[Tensor],
        has_aux: bool = False,
        repeat: bool = False,
    ) -> None:
        trace = Subtrace(name)
        taken = [trace.take(primal, tracked=True) for primal in primals]
        with trace.recording(may_write=True), enable_grad(), Setting(differentiating, name):
            self.returned = Returned(name, function([positive(x) for _, x in taken]), has_aux)
        self._name = name
        self._inputs = [input for input, _ in taken]
        self._count = len(self.returned.outputs)
        self._staged = Staged(trace, self.returned.tensors)
        self.changes_state = bool(trace.writes)
        if not repeat:
            apply_writes(trace)

    def values(self) -> list[Tensor]:
        """Return the tensors that the function returned."""
        return self._staged()

    def pull_back(self, cotangents: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradient for each primal, with the outputs weighted by `cotangents`."""
        start = next_serial()
        variables = [variable(input.outer._local()) for input in self._inputs]
        with enable_grad():
            outputs = self.at(variables)[: self._count]
        return Keeping([*outputs, *cotangents], start).gradients(outputs, cotangents, variables)

    def along(self, velocities: Sequence[Tensor], order: int) -> list[list[Tensor]]:
        """Return `values()`, then the outputs' derivatives of each order along `velocities`."""
        count = len(self.returned.tensors)
        if self._staged.opaque:
            flat = self._along_on_the_tape(velocities, order)
        else:
            flat = self._staged.along(dict(zip(self._inputs, velocities, strict=True)), order)
        return [flat[n * count : (n + 1) * count] for n in range(order + 1)]

    def has_taylor_mode(self) -> bool:
        """Whether the graph shows every rule, and each has a forward mode."""
        return not self._staged.opaque and has_forward_mode(toposort(self._staged.graph.outputs))

    def is_large(self) -> bool:
        """Whether it computes long arrays, and is a plain graph, which a loop's body must be."""
        sizes = [node.type.size for node in toposort(self._staged.graph.outputs) if node.args]
        return not self._staged.opaque and any(not unguarded(n) and n >= _LONG for n in sizes)

    def works_along_one_entry(self) -> bool:
        """Whether an operator along axes, such as `softmax`, turned one entry into one entry."""
        outputs = [y._value for y in self.returned.outputs]
        return any(
            getattr(node.op, "takes_axes", False) and node.type.size == node.args[0].type.size == 1
            for node in dependents(outputs, [input.node for input in self._inputs])
        )

    def mixes_entries(self) -> bool:
        """Whether the one output is shaped as the one primal, and its entries read other ones."""
        (input,), outputs = self._inputs, self.returned.outputs
        alike = [y.shape for y in outputs] == [input.node.shape]
        return alike and not self._staged.opaque and not self.is_elementwise()

    def is_elementwise(self) -> bool:
        """Whether each entry of the one output provably depends on that of the one primal alone."""
        (input,), outputs = self._inputs, self._staged.graph.outputs
        if self._staged.opaque or not self.returned.structure.is_leaf():
            return False
        x = self._staged.nodes.get(input, input.node)
        rows = row_axes(x, dependents(outputs, [x]))
        in_place = all(at.get(outputs[0], axis) == axis for axis, at in rows.apart.items())
        return outputs[0].shape == input.node.shape and not rows.mixed and in_place

    def at(self, primals: Sequence[Tensor]) -> list[Tensor]:
        """Return what `values` would at other primals."""
        return self._staged(dict(zip(self._inputs, primals, strict=True)))

    def _along_on_the_tape(self, velocities: Sequence[Tensor], order: int) -> list[Tensor]:
        """A backward pass is linear in its seed, so its own backward pass is forward mode."""
        trace = Subtrace(self._name)
        primals = [trace.take(input.outer._local(), tracked=True)[1] for input in self._inputs]
        with trace.recording(), enable_grad():
            results = latest = self.at(primals)
            for _ in range(order):
                # Any seed will do, so a rule that reads its value in Python must be stopped.
                seeds = [trace.unknown(y._type) for y in latest if y._step]
                trace.cotangents = [seed._value for seed in seeds]
                pulled = gradients([y for y in latest if y._step], seeds, primals, True)
                check_history(trace, pulled)
                trace.cotangents = []
                slopes = iter(gradients(pulled, velocities, seeds, True))
                latest = [next(slopes) if y._step else zeros_like(y) for y in latest]
                results = results + latest
        return Staged(trace, results)()
