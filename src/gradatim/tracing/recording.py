"""The trace of a compiled function, whose Python a watcher follows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.backends.numpy import to_python
from gradatim.core import dtypes
from gradatim.core.constants import Constants
from gradatim.core.dispatch import Specialization
from gradatim.core.floats import TracedFloat, TracedNumber
from gradatim.core.tensor import Tensor
from gradatim.guards.kinds import same
from gradatim.guards.sizes import SizeWatcher
from gradatim.guards.symbols import Symbols
from gradatim.guards.watcher import current_watcher
from gradatim.ir import BOOL, Array, Graph, Node, Shape, array_type, decompose, placeholder
from gradatim.tracing.arguments import ARRAYS, FLOATS
from gradatim.tracing.trace import Trace


def _hooks_of(tensor: Tensor) -> tuple[Any, ...]:
    step = tensor._step
    return tuple(step.notes.hooks.values()) if step and step.notes else ()


class CallTrace(Trace):
    """It knows the values of this one call, and so can let Python look at a float argument."""

    def __init__(self, name: str, symbols: Symbols) -> None:
        super().__init__(name)
        self._symbols: Symbols | None = symbols
        #: The shape of each array among the arguments, by its position. An int counts as one.
        self.shapes: dict[int, Shape] = {}
        #: For each array or float among the arguments, its position and its input.
        self.arguments: list[tuple[int, Node]] = []
        self.called: dict[Specialization, None] = {}
        self._examples: dict[Node, Array] = {}
        self._numbers = Constants()
        self._floats: list[tuple[int, Node]] = []
        self._looks: dict[tuple[Node, Callable[[Array], Any]], Any] = {}
        #: The values that suppliers have given ahead of the first run.
        self.drawn: dict[Node, Array] = {}
        #: For each value written under `no_grad`, the last one before it that was not.
        self.before_no_grad: dict[Node, Node] = {}

    def rewritten(self, tensor: Tensor, node: Node) -> Node:
        node = super().rewritten(tensor, node)
        self.before_no_grad[node] = self.before_no_grad.get(tensor._value, tensor._value)
        return node

    def stand_in(self, position: int, leaf: Any) -> Any:
        """Return what the function gets in place of one leaf of its arguments."""
        if self._symbols and (type(leaf) is int or isinstance(leaf, np.ndarray)):
            shape = leaf.shape if isinstance(leaf, np.ndarray) else (leaf,)
            self.shapes[position] = self._symbols.shape_at(f"argument {position}", shape)
        if not isinstance(leaf, (*ARRAYS, *FLOATS)):
            return self.shapes[position][0] if type(leaf) is int else leaf
        array = np.asarray(leaf)
        input = placeholder(array_type(self.shapes.get(position, ()), dtypes.as_dtype(array.dtype)))
        tensor = self.adopt(input)
        self.arguments.append((position, input))
        self._examples[input] = array
        if not isinstance(leaf, np.ndarray):
            tensor.__class__ = TracedNumber if isinstance(leaf, np.generic) else TracedFloat
            self._floats.append((position, input))
            self._numbers.assume(input, array)
        return tensor

    def local(self, tensor: Tensor) -> Tensor:
        watcher = current_watcher.get()
        if watcher and tensor._home is None and self.capture_of(tensor) is None:
            watcher.reads.locate_weakly(tensor, "a tensor")
            if _hooks_of(tensor):
                watcher.reads.ask(tensor, _hooks_of)
        return super().local(tensor)

    def array(self, array: Array) -> Tensor:
        if watcher := current_watcher.get():
            watcher.reads.claim(array)
        return super().array(array)

    def reads_contents(self, array: Array) -> None:
        if watcher := current_watcher.get():
            watcher.reads.use_array(array, 0)

    def call(self, function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
        self.called[function] = None
        return super().call(function, args)

    def _shape_of(self, array: Array) -> Shape:
        watcher = current_watcher.get()
        return watcher.reads.shape_of(array) if isinstance(watcher, SizeWatcher) else array.shape

    def known(self, tensor: Tensor, use: str) -> Array | None:
        value = super().known(tensor, use)
        if value is None and (value := self._numbers.value_of(tensor._value)) is not None:
            self._looks[tensor._value, np.ndarray.tobytes] = value.tobytes()
        if value is None and self._symbols and self._symbols.in_use:
            # It may be made of sizes alone.
            raise self._symbols.fail()
        return value

    def look(self, tensor: Tensor, question: Callable[[Array], Any]) -> Any:
        if (value := self._numbers.value_of(tensor._value)) is None:
            return super().look(tensor, question)
        return self._looks.setdefault((tensor._value, question), question(value))

    def condition(self) -> Callable[[Sequence[Any]], bool] | None:
        """Return a test of whether Python would see in other arguments what it saw in these."""
        if not self._looks:
            return None
        nodes, questions = zip(*self._looks, strict=True)
        positions, inputs = zip(*self._floats, strict=True) if self._floats else ((), ())
        run, answers = to_python(Graph(inputs, tuple(decompose(nodes)))), self._looks.values()

        def holds(leaves: Sequence[Any]) -> bool:
            values = run(*[np.asarray(leaves[position]) for position in positions])
            try:
                return all(map(same, map(operator.call, questions, values), answers))
            except (ArithmeticError, ValueError):  # as int() of NaN does
                return False

        return holds

    def perform(self, action: Callable[[], None]) -> None:
        def supply() -> Array:
            action()
            return np.array(True)

        self.supplied(supply, array_type((), BOOL))

    def draws_from(self, generator: Any) -> None:
        if watcher := current_watcher.get():
            watcher.reads.pin(generator)

    def leave(self) -> None:
        if watcher := current_watcher.get():
            watcher.give_up("makes state of its own, such as a parameter or an optimiser")
        # What is drawn eagerly from here on must follow what the trace has drawn.
        for node, supply in self.suppliers.items():
            if node not in self.drawn:
                self.drawn[node] = supply()

    def writes_at_once(self) -> bool:
        return False

    def _present(self) -> dict[Node, Array]:
        self.leave()
        return super()._present() | self._examples | self.drawn

    def forget(self) -> None:
        """Let go of the values of this call."""
        self._examples, self._numbers, self._looks = {}, Constants(), {}
        self.before_no_grad, self._symbols = {}, None
        super().forget()
