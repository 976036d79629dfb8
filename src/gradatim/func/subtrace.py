"""The record of a function that a transform needs as a graph, in or out of `gd.jit`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradatim.autodiff.custom import MARKERS
from gradatim.autodiff.planner import lower
from gradatim.backends.numpy import to_python
from gradatim.core.context import Setting, recorder, user_line
from gradatim.core.conversion import as_tensor, from_array, origin
from gradatim.core.dispatch import Specialization
from gradatim.core.recorder import Recorder
from gradatim.core.tape import Step
from gradatim.core.tensor import Tensor, wrap
from gradatim.core.views import rooted
from gradatim.eager.walk import Walk
from gradatim.func.steps import leaf_of
from gradatim.ir import (
    CONSTANT,
    INPUT,
    Array,
    Graph,
    Node,
    Shape,
    Type,
    array_type,
    placeholder,
    toposort,
)
from gradatim.ops.creation import zeros
from gradatim.tracing.trace import Trace

#: Takes what `Recorder.supplied` does.
Draw: TypeAlias = Callable[[Callable[..., Array], Type], Tensor]


@dataclass(eq=False)
class Input:
    """A value from outside, and the node and the leaf that stand for it."""

    outer: Tensor
    node: Node
    step: Step | None
    #: Whether `outer` holds many examples along its first axis, and `node` one.
    batched: bool
    #: Whether it stands for many values, so that Python must not read it.
    varies: bool


class Subtrace(Trace):
    """A trace whose inputs are tensors of the surroundings, which may be traced themselves.

    Python can read any value that the surroundings know, unless it differs between examples.
    """

    has_rows = False

    def __init__(
        self, name: str, size: int | None = None, draw: Draw | None = None, unknown: str = ""
    ) -> None:
        """`draw` gives the random numbers, if not the surroundings do.

        `unknown` says what a value is that Python can't read, if not an example or a cotangent.
        """
        super().__init__(name)
        self._draw, self._unknown = draw, unknown
        #: The number of examples, under `vmap`.
        self.size = size
        self.inputs: dict[Node, Input] = {}
        #: The step that made each node.
        self.steps: dict[Node, Step] = {}
        #: While forward mode runs a backward pass: the seeds that it will differentiate for.
        self.cotangents: list[Node] = []
        #: Each tensor from outside that the function gave a new value, with its local one.
        self.writes: list[tuple[Tensor, Tensor]] = []
        #: The input that stood for each of those before.
        self.written: list[Input] = []
        #: Whether the block that is being recorded may write to tensors from outside.
        self.may_write = False
        self._parent: Recorder | None = recorder.get()
        self._captured: dict[int, tuple[Tensor, Input, Tensor]] = {}
        self._values: dict[Node, Array] = {}

    @contextlib.contextmanager
    def recording(self, may_write: bool = False) -> Iterator[None]:
        """Record the block. With `may_write`, the caller must pass `writes` on."""
        self._parent, self.may_write = recorder.get(), may_write
        with Setting(recorder, self):
            yield
        self._collect_writes(may_write)
        self._reject_outer_history()

    def inside(self) -> Setting:
        """Return a context for the library's own operations in this trace."""
        return Setting(recorder, self)

    def outside(self) -> Setting:
        return Setting(recorder, self._parent)

    def take(self, outer: Tensor, tracked: bool, batched: bool = False) -> tuple[Input, Tensor]:
        """Return a new input for a tensor of the surroundings, and its local tensor."""
        node = placeholder(array_type(outer.shape[batched:], outer.dtype))
        # An operator's body has no tape, and any of its values may come to need a derivative.
        tracked |= node.type.inexact and bool(outer._home) and not isinstance(outer._home, Trace)
        local = leaf_of(self, node) if tracked else self.adopt(node)
        input = Input(outer._alias(), node, local._step, batched, varies=batched)
        self.inputs[node] = input
        return input, local

    def argument(self, type: Type) -> tuple[Input, Tensor]:
        """Return an input that has no value outside, and its local tensor."""
        input, local = self.take(wrap(None, type), tracked=type.inexact)
        input.varies = True
        return input, local

    def unknown(self, type: Type) -> Tensor:
        """Return a leaf on whose value no result may depend."""
        with self.outside():
            input, local = self.take(zeros(type.shape, type.dtype), tracked=True)
        input.varies = True
        return local

    def bind(self, step: Step, node: Node) -> None:
        super().bind(step, node)
        self.steps[node] = step

    def local(self, tensor: Tensor) -> Tensor:
        if tensor._home is self:
            return tensor
        with self.outside():
            outer = tensor._local()
        if id(outer) not in self._captured:
            input, local = self.take(outer, outer._step is not None)
            if input.step and outer._step and outer._step.notes:
                input.step.noted().hooks.update(outer._step.notes.hooks)
            self._captured[id(outer)] = outer, input, local
            self.aliases.admit(outer, local, self._base_of)
        return self._captured[id(outer)][2]

    def _base_of(self, view: Tensor) -> Tensor:
        assert view._view is not None
        return self.local(view._view.base)

    def before_write(self, tensor: Tensor) -> None:
        # Only the surroundings know which of their own inputs are views of one another.
        if self._parent and (outer := self.aliases.outer(tensor)) is not None:
            with self.outside():
                self._parent.before_write(rooted(outer)[0])
        super().before_write(tensor)

    def source_of(self, tensor: Tensor) -> Tensor | None:
        input = self.inputs.get(tensor._value)
        return input.outer if input and input.step and input.step is tensor._step else None

    def array(self, array: Array) -> Tensor:
        with self.outside():
            outer = as_tensor(array)
        return self.take(outer, tracked=False)[1]

    def reads_contents(self, array: Array) -> None:
        if self._parent:
            self._parent.reads_contents(array)

    def supplied(self, supply: Callable[..., Array], type: Type) -> Tensor:
        if self._draw:
            return self._draw(supply, type)
        size = self.size
        drawn = type if size is None else array_type((size, *type.shape), type.dtype)

        @functools.wraps(supply)
        def draw(shape: Shape = drawn.shape, *generator: object) -> Array:
            return supply(shape, *generator)

        with self.outside():
            outer = self._parent.supplied(draw, drawn) if self._parent else from_array(draw())
        return self.take(outer, tracked=False, batched=size is not None)[1]

    def known(self, tensor: Tensor, use: str) -> Array:
        for node in toposort([tensor._value], self._values):
            if node.op is INPUT:
                self._values[node] = self._value_outside(self.inputs.get(node), use)
            elif node.op is CONSTANT:
                self._values[node] = node.params["value"]
            elif all(arg in self._values for arg in node.args):
                # Keeping what is simple to work out makes a long loop of branches cheap.
                args = [self._values[arg] for arg in node.args]
                if node.op in MARKERS:
                    self._values[node] = args[0]
                elif isinstance(node.op, Specialization) and node.op.single:
                    self._values[node] = node.op.run(*args)[0]
        if tensor._value not in self._values:
            outputs, _ = lower([tensor._value])
            inputs = tuple(node for node in toposort(outputs) if node.op is INPUT)
            run = to_python(Graph(inputs, tuple(outputs)))
            self._values[tensor._value] = run(*[self._values[node] for node in inputs])[0]
        return self._values[tensor._value]

    def look(self, tensor: Tensor, question: Callable[[Array], Any]) -> Any:
        return None if self._varies(tensor._value) else super().look(tensor, question)

    def _varies(self, node: Node) -> bool:
        inputs = [self.inputs[x] for x in toposort([node]) if x in self.inputs]
        return any(
            x.varies
            or (isinstance(home := x.outer._home, Subtrace) and home._varies(x.outer._value))
            for x in inputs
        )

    def was_read(self, input: Input) -> bool:
        """Whether Python has seen a value that comes of `input`."""
        return input.node in self._values

    def _value_outside(self, input: Input | None, use: str) -> Array:
        if input is None or input.varies:
            what = "differs between examples" if input and input.batched else "is a cotangent"
            what = self._unknown or what
            raise TypeError(
                f"{user_line()}: under {self.name}, {use} needs a value that {what}, so it has no "
                "single one. Select with gd.where or gd.func.cond, and compute with gd's operators."
            )
        with Setting(recorder, input.outer._home):
            return input.outer._array(use)

    def runs_at_once(self) -> bool:
        return self._parent is None or self._parent.runs_at_once()

    def concrete(self, tensor: Tensor) -> Array:
        return self.known(tensor, "a new parameter or buffer")

    def inline(self, compiled: object) -> None:
        if self._parent:
            self._parent.inline(compiled)

    def perform(self, action: Callable[[], None]) -> None:
        if self._draw:
            raise TypeError(f"{user_line()}: {self.name} can't set the seed. Set it outside.")
        self._parent.perform(action) if self._parent else action()

    def draws_from(self, generator: object) -> None:
        if self._parent:
            self._parent.draws_from(generator)

    def leave(self) -> None:
        if self._parent:
            self._parent.leave()

    def reads_grad(self, tensor: Tensor) -> None:
        for outer, _, local in list(self._captured.values()):
            if local is tensor:
                with self.outside():
                    gradient = outer.grad
                tensor._grad = None if gradient is None else self.local(gradient)

    def writes_grad(self, tensor: Tensor) -> None:
        if any(local is tensor for _, _, local in self._captured.values()):
            raise RuntimeError(
                f"{self.name}: the function sets .grad of a tensor ({tensor._type}) from outside. "
                "Return the gradient instead, from gd.grad or gd.func.grad."
            )

    def _collect_writes(self, allowed: bool) -> None:
        for key, (outer, input, local) in list(self._captured.items()):
            if local._view:
                continue
            node = origin(local._value)
            if node is input.node:
                continue
            if not allowed:
                raise self.refusal(local, "in a backward step. Use gd.grad or gd.func.grad there")
            if local._step is not input.step:
                raise self.refusal(
                    local,
                    "that needs a gradient, or a value that does. Return the new value instead, "
                    "or write under gd.no_grad()",
                )
            with self.inside():
                self.writes.append((outer, local.detach() if input.step else local))
            self.written.append(input)
            del self._captured[key]

    def refusal(self, written: Tensor, reason: str) -> RuntimeError:
        return RuntimeError(
            f"{self.name}: the function writes to a tensor ({written._type}) from outside {reason}."
        )

    def _reject_outer_history(self) -> None:
        """Each input is a leaf here, so a gradient for one can't pass through another's history."""
        inputs = [input for input in self.inputs.values() if input.outer._step]
        asked = [i.outer._step for i in inputs if i.outer._step and i.step in self.asked]
        behind = [s for i in inputs if i.outer._step for s in i.outer._step.parents if s]
        if asked and Walk(behind, asked).targets:
            raise RuntimeError(
                f"{self.name}: the function takes a gradient through history that a tensor had "
                "before the call. Compute that tensor inside the function, or use gd.func.vjp."
            )
