"""What dispatch needs from whatever is recording a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from gradatim.core.constants import Constants
from gradatim.core.tape import Step
from gradatim.ir import Array, Node, Type
from gradatim.ir.limits import check_operations

# Tensors and operators refer to their recorder, so this interface can't name their classes.
# Each subclass does.
Tensor: TypeAlias = Any
Specialization: TypeAlias = Any


class Recorder:
    """While one is current, tensors hold nodes in place of arrays."""

    #: Whether its nodes belong to the user's line that is running, and serve no other.
    has_lines = True

    def __init__(self) -> None:
        #: Steps that a pass has used up. They keep their nodes, which cost nothing.
        self.spent: set[Step] = set()
        #: Steps whose history the graph doesn't show, so that only the tape can follow it.
        self.opaque: set[Step] = set()
        #: Steps whose gradients were asked for, and those among them that nobody named.
        self.asked: set[Step] = set()
        self.swept: set[Step] = set()
        #: Lines for `explain`.
        self.notes: list[str] = []
        #: The compiled functions that were called, and so have become part of this record.
        self.inlined: list[Any] = []
        self._constants = Constants()
        self._operations = 0

    def count_operation(self) -> None:
        """Note one more operation, and raise if there are too many."""
        self._operations += 1
        check_operations(self, self._operations)

    def local(self, tensor: Tensor) -> Tensor:
        """Return the tensor that stands for `tensor` here: itself, if it was made here."""
        raise NotImplementedError

    def source_of(self, tensor: Tensor) -> Tensor | None:
        """Return the tensor of the surroundings that a local leaf stands for, if there is one."""
        return None

    def adopt(self, node: Node) -> Tensor:
        """Return a new tensor for a node that was made here."""
        raise NotImplementedError

    def array(self, array: Array) -> Tensor:
        """Return the tensor that stands for a NumPy array of the user's."""
        raise NotImplementedError

    def reads_contents(self, array: Array) -> None:
        """Note that the record depends on the entries of a NumPy array of the user's."""

    def supplied(self, supply: Callable[[], Array], type: Type) -> Tensor:
        """Return a tensor whose value `supply` gives anew for each run."""
        raise NotImplementedError

    def draws_from(self, generator: Any) -> None:
        """Note that the record's suppliers use this very `gd.random.Generator`."""

    def concrete(self, tensor: Tensor) -> Array:
        """Return the value that a local tensor has now, for state that is made eagerly."""
        raise NotImplementedError

    def known(self, tensor: Tensor, use: str) -> Array | None:
        """Return the value of a local tensor for `use`, if it is the same in every run."""
        return self._constants.value_of(tensor._value)

    def runs_at_once(self) -> bool:
        """Whether the record is run eagerly and then dropped, as that of an eager `jvp` is."""
        return False

    def look(self, tensor: Tensor, question: Callable[[Array], Any]) -> Any:
        """Return the answer to a question about a local number, or `None` if it has no value."""
        try:
            value = self.known(tensor, "Python")
        except TypeError:
            return None
        return None if value is None else question(value)

    def require_tape(self, action: str) -> None:
        """Raise if `action`, which only the tape can remember, would be lost here."""

    def call(self, function: Specialization, args: Sequence[Tensor]) -> list[Tensor]:
        """Record a call."""
        raise NotImplementedError

    def nodes_of(self, step: Step) -> list[Node]:
        """Return the values that `step` has stood for: several, if its tensor was written to."""
        raise NotImplementedError

    def bind(self, step: Step, node: Node) -> None:
        """Note that `step` made `node`."""

    def prefers_tape(self, steps: Iterable[Step]) -> bool:
        """Whether a pass over `steps` should append each operator's VJP, and not a request."""
        return False

    def before_write(self, tensor: Tensor) -> None:
        """Note that a local tensor, which is no view here, is about to be written to."""

    def strided_source(self, tensor: Tensor) -> Tensor | None:
        """Return the tensor outside that a local one stands for. Its strides now matter."""
        return None

    def rewritten(self, tensor: Tensor, node: Node) -> Node:
        """Return the node for a local tensor that takes a new value and keeps its history."""
        return node

    def reads_grad(self, tensor: Tensor) -> None:
        """Note that `.grad` of a local tensor is about to be read."""

    def writes_grad(self, tensor: Tensor) -> None:
        """Note that `.grad` of a local tensor is about to be replaced."""

    def inline(self, compiled: Any) -> None:
        """Note that a compiled function is about to be recorded as part of this."""
        self.inlined.append(compiled)

    def perform(self, action: Callable[[], None]) -> None:
        """Do `action` in its turn among the draws: in every run, if this is a compiled function."""
        action()

    def leave(self) -> None:
        """Note that some work is about to be done eagerly, where the record won't show it."""

    def writes_at_once(self) -> bool:
        """Whether a write that sets up state should go past the record, and so happen only once."""
        return True


class Stateful:
    """A module or an optimiser. It is one leaf of a tree, even if a subclass is a dataclass."""

    __slots__ = ()

    def _compiled_as(self, compiled: Any) -> Any:
        """Return what `gd.jit` gives for this object, from its compiled function."""
        return compiled
