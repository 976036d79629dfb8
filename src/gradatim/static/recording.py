"""What a `program_guard` records: operators as nodes, with the tape beside them."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gradatim.core import dtypes
from gradatim.core.conversion import origin
from gradatim.core.tape import Rule, Step
from gradatim.core.tensor import Tensor
from gradatim.core.views import attach
from gradatim.ir import INPUT, Array, Node, constant, toposort
from gradatim.tracing.trace import Trace

#: Whether gradients go through the transforms, or are operator-level VJPs.
through_primitives: ContextVar[bool] = ContextVar("through_primitives", default=True)


class Transformed(Rule):
    """The result of a transform. Its step only says what it depends on: the graph says how."""

    name = "a transform"
    consumable = False

    def backward(self, step: Step, cotangent: Any, wanted: tuple[bool, ...]) -> Sequence[Any]:
        raise TypeError(
            "A gradient can't pass through both a hook or a PyLayer and the result of "
            "forward_grad, linearize or transpose. Use gradients alone, or plain operators."
        )


TRANSFORMED = Transformed()


class _NeverSpent(set[Step]):
    """A program's history holds no arrays, so no pass frees it."""

    def __contains__(self, step: object) -> bool:
        return False


class ProgramTrace(Trace):
    """The history of a program. It only grows: transforms change how it is spelled, elsewhere."""

    #: Each is given its shape, which the feeds settle.
    suppliers: dict[Node, Callable[..., Array]]

    def __init__(self) -> None:
        super().__init__("a static program")
        self.spent = _NeverSpent()
        #: Every value that the program defines, oldest first.
        self.values: dict[Node, None] = {}
        #: Forward tangents that `transpose` has removed.
        self.removed: set[Node] = set()
        self.feeds: dict[str, Node] = {}
        #: The seeds without a history that `linearize` and `transpose` were given.
        self.seeds: set[Node] = set()
        self._variables: list[weakref.ref[Tensor]] = []
        #: In a clone, the tensor that stands for each variable made before it was cloned.
        self._borrowed: dict[Tensor, Tensor] = {}

    def clone(self) -> ProgramTrace:
        """Return a copy that grows apart. The variables made so far belong to both."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            # A step's nodes are a fact about the step, which both have.
            if isinstance(value, dict | list | set) and name != "_nodes":
                setattr(other, name, copy.copy(value))
        other.captures, other._by_id, other._variables = [], {}, []
        alive = [(v, v) for ref in self._variables if (v := ref()) is not None]
        other._borrowed = {
            v: other._copy_of(local) for v, local in [*alive, *self._borrowed.items()]
        }
        copies = {id(local): other._borrowed[v] for v, local in [*alive, *self._borrowed.items()]}
        for capture in self.captures:
            twin = dataclasses.replace(capture, local=other._copy_of(capture.local))
            copies[id(capture.local)] = twin.local
            other.captures.append(twin)
            other._by_id[id(twin.tensor)] = other._by_id[id(twin.local)] = twin
        for local in [*[v for v, _ in alive], *self._borrowed.values()]:
            if local._view and (base := copies.get(id(local._view.base))) is not None:
                attach(copies[id(local)], base, local._view.path)
        other.aliases = self.aliases.copy(copies)
        return other

    def _copy_of(self, tensor: Tensor) -> Tensor:
        local = tensor._alias()
        local._home, local._parked = self, tensor._parked
        return local

    def adopt(self, node: Node) -> Tensor:
        self.values[node] = None
        variable = super().adopt(node)
        self._variables.append(weakref.ref(variable))
        return variable

    def local(self, tensor: Tensor) -> Tensor:
        tensor = self._borrowed.get(tensor, tensor)
        if isinstance(tensor._home, ProgramTrace):
            self.require(tensor, "This variable")
            if tensor._home is not self:
                return self._borrowed.setdefault(tensor, self._copy_of(tensor))
        return super().local(tensor)

    def require(self, variable: Tensor, what: str) -> None:
        """Raise unless the program defines `variable`."""
        node = variable._value
        if node in self.removed:
            raise ValueError(
                f"{what} ({variable._type}) is a forward tangent that transpose has removed. "
                "Pass retain_fwd=True to keep it."
            )
        if variable._home is not self and node not in self.values:
            raise ValueError(
                f"{what} ({variable._type}) belongs to another program. Compute it inside this "
                "program's program_guard."
            )

    def node_of(self, tensor: Tensor, what: str) -> Node:
        """Return the present value of a variable or parameter, and record nothing."""
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{what} must be a variable, got {type(tensor).__name__}.")
        if tensor._home is None:
            capture = self._by_id.get(id(tensor))
            if capture is None:
                raise ValueError(
                    f"{what} ({tensor._type}) is a tensor that the program never uses."
                )
            tensor = capture.local
        else:
            tensor = self._borrowed.get(tensor, tensor)
            self.require(tensor, what)
        node: Node = tensor._value
        return node

    def fetched(self, caller: str, fetch_list: Any) -> list[Node]:
        """Return the present value of each variable in `fetch_list`."""
        items = enumerate([fetch_list] if isinstance(fetch_list, Tensor) else fetch_list or ())
        return [self.node_of(item, f"{caller}: fetch_list[{index}]") for index, item in items]

    def bind(self, step: Step, node: Node) -> None:
        self.values[node] = None
        super().bind(step, node)

    def array(self, array: Array) -> Tensor:
        return self.adopt(constant(array, dtypes.as_dtype(array.dtype)))

    def reads_grad(self, tensor: Tensor) -> None:
        """A program's `.grad` is its own: it starts as `None` in every run."""

    def prefers_tape(self, steps: Iterable[Step]) -> bool:
        return not through_primitives.get() and all(s.rule is not TRANSFORMED for s in steps)

    def kept(self) -> list[Node]:
        """Return the values that are part of the program.

        The library's own probes, such as a proof that rows stay apart, read inputs that no run has.
        """
        declared = {*self.feeds.values(), *self.parameters(), *self.suppliers}
        probes: set[Node] = set()
        for node in toposort(self.values, declared):
            if node.op is INPUT or not probes.isdisjoint(node.args):
                probes.add(node)
        return [node for node in self.values if node not in probes and node not in self.removed]

    def updates(self) -> list[tuple[Tensor, Node, Node]]:
        """Return each parameter that a run writes to, with its input and its new value."""
        found = []
        for capture in self.captures:
            if capture.local._view:
                continue
            node = origin(capture.local._value)
            if node is not capture.input and capture.tensor is not None:
                found.append((capture.tensor, capture.input, node))
        return found

    def parameters(self) -> dict[Node, Tensor]:
        """Return the eager tensor behind each input that has one."""
        return {c.input: c.tensor for c in self.captures if c.tensor is not None}

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Forget what the block records, if it raises."""
        values, captures = len(self.values), len(self.captures)
        try:
            yield
        except BaseException:
            while len(self.values) > values:
                self.values.popitem()
            for capture in self.captures[captures:]:
                del self._by_id[id(capture.tensor)], self._by_id[id(capture.local)]
            del self.captures[captures:]
            raise
