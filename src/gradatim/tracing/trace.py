"""The record of one run of a Python function."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np

from gradatim.autodiff.planner import lower
from gradatim.backends.numpy import to_python
from gradatim.core import dtypes
from gradatim.core.aliasing import MADE_OUTSIDE, Aliases
from gradatim.core.context import grad_enabled, user_frame, user_line
from gradatim.core.conversion import fresh, make_leaf
from gradatim.core.dispatch import Specialization
from gradatim.core.recorder import Recorder
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor, outlived, wrap
from gradatim.ir import INPUT, Array, Graph, Node, Type, array_type, constant, placeholder, toposort
from gradatim.tracing.broadcasts import warn_of_outer_broadcast
from gradatim.tracing.usage import owner_of


@dataclass(eq=False)
class Outsider:
    """A tensor that was not made in the trace, and the local one that stands for it."""

    tensor: Tensor | None  # None once it is known only as an argument
    local: Tensor
    input: Node
    first_value: Node
    step: Step | None
    #: Whether the function reached it other than through its arguments.
    captured: bool = False
    #: Whether its `.grad` was there, if the function read that before setting it.
    had_grad: bool | None = None
    grad_input: Node | None = None
    wrote_grad: bool = False
    #: The view through which it was first reached, if it is the base of one.
    view: Outsider | None = None


@dataclass(eq=False)
class HeldArray:
    """A NumPy array that the function reached."""

    array: Array
    #: What it held then, until the function has returned.
    snapshot: Array | None
    input: Node

    def keeps_its_type(self) -> bool:
        return self.array.shape == self.input.shape and (
            self.array.dtype == self.input.dtype
            or dtypes.as_dtype(self.array.dtype) == self.input.dtype
        )

    def unchanged(self) -> bool:
        if self.snapshot is None or not self.keeps_its_type():
            return False
        return self.array.tobytes() == self.snapshot.tobytes()


class Trace(Recorder):
    """Records operators as nodes, and keeps the tape beside them.

    A tensor from outside is never changed: a local one takes its place, and its updates.
    """

    #: Whether axis 0 is taken for rows, so that broadcasting it against itself deserves a warning.
    has_rows = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.outsiders: list[Outsider] = []
        self.arrays: list[HeldArray] = []
        self.suppliers: dict[Node, Callable[[], Array]] = {}
        self.holders: list[object] = []
        self.aliases = Aliases()
        #: The local tensors whose strides outside decided whether a reshape is a copy.
        self.strided: set[Tensor] = set()
        #: Constants for the arrays that the function itself wrote to after using them.
        self.overwritten: dict[Node, Node] = {}
        self._array_sites: dict[int, set[Any]] = defaultdict(set)
        self._keepers: list[Tensor] = []
        self._by_id: dict[int, Outsider] = {}
        self._arrays_by_id: dict[int, HeldArray] = {}
        self._nodes: dict[Step, list[Node]] = {}

    def __str__(self) -> str:
        return self.name

    def adopt(self, node: Node) -> Tensor:
        return wrap(node, node.type, None, self)

    def admit(self, tensor: Tensor) -> Outsider:
        """Return the record of a tensor from outside, making it if need be."""
        if id(tensor) not in self._by_id:
            if tensor._home is not None:
                raise outlived(tensor)
            input = placeholder(tensor._type)
            local = self.adopt(input)
            if tensor._step:
                make_leaf(local)
                assert local._step is not None
                if tensor._step.rule:
                    local._step.rule = MADE_OUTSIDE
                    # `backward` must still find this step after `local` has been written to.
                    self._keepers.append(local._alias())
                    local._step.noted().owner = weakref.ref(self._keepers[-1])
                local._step.noted().hooks.update(
                    tensor._step.notes.hooks if tensor._step.notes else {}
                )
            outsider = Outsider(tensor, local, input, local._value, local._step)
            self.outsiders.append(outsider)
            self._by_id[id(tensor)] = self._by_id[id(local)] = outsider
            self.aliases.admit(tensor, local, self._base_of)
        return self._by_id[id(tensor)]

    def _base_of(self, view: Tensor) -> Tensor:
        assert view._view is not None
        is_new = id(view._view.base) not in self._by_id
        base = self.admit(view._view.base)
        if is_new:
            base.view = self._by_id[id(view)]
        return base.local

    def strided_source(self, tensor: Tensor) -> Tensor | None:
        if (outer := self.aliases.outer(tensor)) is not None:
            self.strided.add(tensor)
        return outer

    def before_write(self, tensor: Tensor) -> None:
        self.aliases.write(tensor, self._base_of)

    def forget_arguments(self) -> None:
        """Let go of the tensors that only this one call was given."""
        self.aliases = Aliases()
        for outsider in self.outsiders:
            if not outsider.captured:
                del self._by_id[id(outsider.tensor)]
                outsider.tensor = None

    def outsider_of(self, local: Tensor) -> Outsider | None:
        return self._by_id.get(id(local))

    def local(self, tensor: Tensor) -> Tensor:
        if tensor._home is self:
            return tensor
        outsider = self.admit(tensor)
        outsider.captured = True
        return outsider.local

    def array(self, array: Array) -> Tensor:
        frame = user_frame()
        # By its place in the source, which the read and the write of `x[index] += y` share.
        site = frame.f_code, _source_spans(frame.f_code)[frame.f_lasti // 2]
        self._array_sites[id(owner_of(array))].add(site)
        held = self._arrays_by_id.get(id(array))
        if held is None or not held.unchanged():
            input = placeholder(array_type(array.shape, dtypes.as_dtype(array.dtype)))
            held = self._arrays_by_id[id(array)] = HeldArray(array, np.array(array), input)
            self.arrays.append(held)
        return self.adopt(held.input)

    def settle_arrays(self) -> dict[int, int]:
        """Decide which arrays are read on every call, once the user's code has returned.

        Return how many places gave each to an operator, by the id of its owner.
        """
        for held in self.arrays:
            if held.snapshot is not None and not held.unchanged():
                self.overwritten[held.input] = constant(held.snapshot, held.input.dtype)
            held.snapshot = None
        self.arrays = [held for held in self.arrays if held.input not in self.overwritten]
        self._arrays_by_id.clear()
        owners = {id(owner_of(held.array)) for held in self.arrays}
        sites, self._array_sites = self._array_sites, defaultdict(set)
        return {owner: len(places) for owner, places in sites.items() if owner in owners}

    def present_values(self, known: Container[Node]) -> dict[Node, Callable[[], Array]]:
        """Return a way to read each input from outside that is not among `known`."""
        readers = dict(self.suppliers)
        for outsider in self.outsiders:
            if outsider.tensor is not None:
                readers[outsider.input] = functools.partial(getattr, outsider.tensor, "_value")
        for held in self.arrays:
            readers[held.input] = functools.partial(np.array, held.array, held.input.dtype)
        return {node: read for node, read in readers.items() if node not in known}

    @contextmanager
    def without_writes(self) -> Iterator[None]:
        """Raise if the block writes to a tensor from outside: the write would be lost."""
        before = {outsider: outsider.local._value for outsider in self.outsiders}
        yield
        for outsider in self.outsiders:
            value = before.get(outsider, outsider.first_value)
            if outsider.local._value is not value:
                outsider.local._value = value
                raise RuntimeError(
                    f"A hook or a PyLayer inside {self.name} writes to a tensor during a backward "
                    "pass that starts outside. Take the gradient inside the compiled function."
                )

    def supplied(self, supply: Callable[[], Array], type: Type) -> Tensor:
        input = placeholder(type)
        self.suppliers[input] = supply
        return self.adopt(input)

    def concrete(self, tensor: Tensor) -> Array:
        known = {o.input: o.tensor._value for o in self.outsiders if o.tensor is not None}
        known |= {h.input: h.array if h.snapshot is None else h.snapshot for h in self.arrays}
        outputs, _ = lower([tensor._value])
        inputs = [node for node in toposort(outputs) if node.op is INPUT]
        if not all(node in known or node in self.suppliers for node in inputs):
            raise TypeError(
                f"{user_line()}: a parameter or buffer is made once, so it can't start from an "
                "argument of a compiled function. Make it outside, or from a shape alone."
            )
        values = [known[node] if node in known else self.suppliers[node]() for node in inputs]
        return to_python(Graph(tuple(inputs), tuple(outputs)))(*values)[0]

    def call(self, function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
        locals_ = [self.local(arg) for arg in args]
        parents = [arg._step if grad_enabled.get() else None for arg in locals_]
        # What is not on the tape is cut off in the graph too, so that the two always agree.
        nodes = tuple(
            a._value if s else fresh(a._value) for a, s in zip(locals_, parents, strict=True)
        )
        if self.has_rows:
            warn_of_outer_broadcast(function)
        results = [self.adopt(node) for node in function.record(nodes)]
        if any(parents):
            rule = function.rule(tuple(parent is not None for parent in parents))
            if rule.differentiable:
                # The rule reads a second copy of the results, as it does their twins on the tape.
                rule.attach(parents, [*nodes, *function.record(nodes)], results)
        for result in results:
            if result._step:
                self.bind(result._step, result._value)
        return results

    def bind(self, step: Step, node: Node) -> None:
        self._nodes.setdefault(step, []).append(node)

    def nodes_of(self, step: Step) -> list[Node]:
        return self._nodes[step]

    def rewritten(self, tensor: Tensor, node: Node) -> Node:
        node, step = fresh(node), tensor._step or tensor._parked
        if step:
            self.bind(step, node)
            if step.rule:
                self.opaque.add(step)
        return node

    def reads_grad(self, tensor: Tensor) -> None:
        outsider = self.outsider_of(tensor)
        if outsider is None or outsider.tensor is None:
            return
        if outsider.had_grad is None and not outsider.wrote_grad:
            outsider.had_grad = outsider.tensor._grad is not None
            if outsider.had_grad:
                outsider.grad_input = placeholder(tensor._type)
                tensor._grad = self.adopt(outsider.grad_input)

    def writes_grad(self, tensor: Tensor) -> None:
        if outsider := self.outsider_of(tensor):
            outsider.wrote_grad = True

    def uses(self, holder: object) -> None:
        self.holders.append(holder)


@functools.lru_cache(maxsize=64)
def _source_spans(code: CodeType) -> list[Any]:
    return list(code.co_positions())
