"""The record of one run of a Python function."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gradatim.autodiff.planner import lower
from gradatim.backends.numpy import to_python
from gradatim.core import dtypes
from gradatim.core.aliasing import MADE_OUTSIDE, Aliases
from gradatim.core.context import grad_enabled, user_line
from gradatim.core.conversion import fresh, make_leaf
from gradatim.core.dispatch import Specialization
from gradatim.core.recorder import Recorder
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor, outlived, wrap
from gradatim.ir import INPUT, Array, Graph, Node, Shape, Type, array_type, placeholder, toposort
from gradatim.tracing.broadcasts import warn_of_outer_broadcast

_LONG_TRACE = 2000


@dataclass(eq=False)
class CapturedTensor:
    """A tensor that was not made in the trace, and the local one that stands for it."""

    tensor: Tensor | None  # None once the call that was traced is over
    local: Tensor
    input: Node
    first_value: Node
    step: Step | None
    #: Whether the function reached it other than as the base of a view.
    direct: bool = False
    #: Whether its `.grad` was there, if the function read that before setting it.
    had_grad: bool | None = None
    grad_input: Node | None = None
    wrote_grad: bool = False
    #: The view through which it was first reached, if it is the base of one.
    view: CapturedTensor | None = None


@dataclass(eq=False)
class HeldArray:
    """A NumPy array that the function reached."""

    array: Array
    #: What it held then.
    snapshot: Array
    input: Node

    def unchanged(self) -> bool:
        array, snapshot = self.array, self.snapshot
        same_type = array.shape == snapshot.shape and array.dtype == snapshot.dtype
        return same_type and array.tobytes() == snapshot.tobytes()


class Trace(Recorder):
    """Records operators as nodes, and keeps the tape beside them.

    A tensor from outside is never changed: a local one takes its place, and its updates.
    """

    #: Whether axis 0 is taken for rows, so that broadcasting it against itself deserves a warning.
    has_rows = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.captures: list[CapturedTensor] = []
        self.arrays: list[HeldArray] = []
        self.suppliers: dict[Node, Callable[[], Array]] = {}
        self.aliases = Aliases()
        #: The local tensors whose strides outside decided whether a reshape is a copy.
        self.strided: set[Tensor] = set()
        #: What orders the calls of `gd.print`, once there has been one.
        self.token: Tensor | None = None
        self._keepers: list[Tensor] = []
        self._by_id: dict[int, CapturedTensor] = {}
        self._arrays_by_id: dict[int, HeldArray] = {}
        self._nodes: dict[Step, list[Node]] = {}

    def __str__(self) -> str:
        return self.name

    def count_operation(self) -> None:
        super().count_operation()
        if self._operations == _LONG_TRACE:
            self.notes.append(
                f"{user_line()}: the trace passes {_LONG_TRACE:,} operations here. If a Python "
                "loop makes them, gd.func.scan would compile sooner, as it records one step."
            )

    def adopt(self, node: Node) -> Tensor:
        return wrap(node, node.type, None, self)

    def admit(self, tensor: Tensor) -> CapturedTensor:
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
            capture = CapturedTensor(tensor, local, input, local._value, local._step)
            self.captures.append(capture)
            self._by_id[id(tensor)] = self._by_id[id(local)] = capture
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

    def forget(self) -> None:
        """Let go of the tensors and arrays from outside. The tape stays."""
        self.forget_arrays()
        self.aliases = Aliases()
        for capture in self.captures:
            self._by_id.pop(id(capture.tensor), None)
            capture.tensor = None

    def forget_arrays(self) -> None:
        self.arrays, self._arrays_by_id = [], {}

    def release(self) -> None:
        """Let go of everything, and so break the cycles between a trace and its tensors."""
        self.__dict__ = {"name": self.name}

    def capture_of(self, local: Tensor) -> CapturedTensor | None:
        return self._by_id.get(id(local))

    def local(self, tensor: Tensor) -> Tensor:
        if tensor._home is self:
            return tensor
        capture = self.admit(tensor)
        capture.direct = True
        return capture.local

    def array(self, array: Array) -> Tensor:
        held = self._arrays_by_id.get(id(array))
        if held is None or not held.unchanged():
            input = placeholder(array_type(self._shape_of(array), dtypes.as_dtype(array.dtype)))
            held = self._arrays_by_id[id(array)] = HeldArray(array, np.array(array), input)
            self.arrays.append(held)
        return self.adopt(held.input)

    def _shape_of(self, array: Array) -> Shape:
        return tuple(array.shape)

    def present_values(self, known: Container[Node]) -> dict[Node, Callable[[], Array]]:
        """Return a way to read each tensor and draw from outside that is not among `known`."""
        readers = dict(self.suppliers)
        for capture in self.captures:
            if capture.tensor is not None:
                readers[capture.input] = functools.partial(getattr, capture.tensor, "_value")
        return {node: read for node, read in readers.items() if node not in known}

    @contextmanager
    def without_writes(self) -> Iterator[None]:
        """Raise if the block writes to a tensor from outside: the write would be lost."""
        before = {capture: capture.local._value for capture in self.captures}
        yield
        for capture in self.captures:
            value = before.get(capture, capture.first_value)
            if capture.local._value is not value:
                capture.local._value = value
                raise RuntimeError(
                    f"A hook or a PyLayer inside {self.name} writes to a tensor during a backward "
                    "pass that starts outside. Take the gradient inside the compiled function."
                )

    def supplied(self, supply: Callable[[], Array], type: Type) -> Tensor:
        input = placeholder(type)
        self.suppliers[input] = supply
        return self.adopt(input)

    def _present(self) -> dict[Node, Array]:
        """Return the inputs whose values are known now."""
        known = {c.input: c.tensor._value for c in self.captures if c.tensor is not None}
        return known | {held.input: held.snapshot for held in self.arrays}

    def concrete(self, tensor: Tensor) -> Array:
        known = self._present()
        outputs, _ = lower([tensor._value])
        inputs = [node for node in toposort(outputs) if node.op is INPUT]
        if not all(node in known or node in self.suppliers for node in inputs):
            raise TypeError(
                f"{user_line()}: a parameter or buffer is made once, so it can't start from "
                "a feed. Make it outside, or from a shape alone."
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
                # The rule saves its own copy of the results, as it does on the eager tape.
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
        capture = self.capture_of(tensor)
        if capture is None or capture.tensor is None:
            return
        if capture.had_grad is None and not capture.wrote_grad:
            capture.had_grad = capture.tensor._grad is not None
            if capture.had_grad:
                capture.grad_input = placeholder(tensor._type)
                tensor._grad = self.adopt(capture.grad_input)

    def writes_grad(self, tensor: Tensor) -> None:
        if capture := self.capture_of(tensor):
            capture.wrote_grad = True
