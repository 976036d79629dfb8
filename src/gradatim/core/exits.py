"""The ways in which a value leaves a tensor, for Python or for another library."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from gradatim.core.context import differentiating, grad_enabled, user_line
from gradatim.core.devices import DLPACK_CPU
from gradatim.core.scipy_stats import propagated_nan
from gradatim.ir import Array, Type

#: While it is set, it gains the history of each tensor whose numbers leave the library.
dropped: ContextVar[list[Any] | None] = ContextVar("dropped", default=None)


class Exits:
    """A base of `Tensor`."""

    __slots__ = ()

    if TYPE_CHECKING:
        _type: Type

        @property
        def requires_grad(self) -> bool: ...

        def _array(self, use: str) -> Array: ...

        def _local(self) -> Any: ...

    def _note_exit(self) -> None:
        if (steps := dropped.get()) is not None and grad_enabled.get():
            steps.append(self._local()._step)

    def numpy(self) -> Array:
        """Return a copy of the value, without its history."""
        self._note_exit()
        return np.array(self._array("numpy()"), order="C")

    def tolist(self) -> Any:
        """Return the value as nested lists."""
        self._note_exit()
        return self._array("tolist()").tolist()

    def item(self) -> Any:
        """Return the only entry, as a Python number."""
        self._note_exit()
        return self._only_entry("item()")

    def _only_entry(self, use: str) -> Any:
        array = self._array(use)
        if array.size != 1:
            raise ValueError(f"{use} needs a tensor with one entry, got {self._type}.")
        return array.item()

    def _number(self, use: str) -> Any:
        if (name := differentiating.get()) and grad_enabled.get() and self.requires_grad:
            raise TypeError(
                f"{user_line()}: under {name}, {use} of this tensor would drop its derivative, as "
                "math.sin(x) does. Compute with gd's operators, or call item() if that is meant."
            )
        self._note_exit()
        return self._only_entry(use)

    def __bool__(self) -> bool:
        try:
            return bool(self._only_entry("a branch"))
        except TypeError:
            if propagated_nan(self):
                return False
            raise

    def __float__(self) -> float:
        return float(self._number("float()"))

    def __complex__(self) -> complex:
        return complex(self._number("complex()"))

    def __int__(self) -> int:
        return int(self._only_entry("int()"))

    def __index__(self) -> int:
        return int(self._array("an index").__index__())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self._array("conversion to a NumPy array")
        if self.requires_grad:
            raise TypeError(
                f"Converting this tensor ({self._type}) to a NumPy array would drop its gradient. "
                "Call .numpy() if that is meant."
            )
        if copy is False:
            shared = np.asarray(array, dtype=dtype, copy=False).view()
            shared.flags.writeable = False
            return shared
        return np.array(array, dtype=dtype)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export a copy. PyTorch would write even to memory that is marked read-only."""
        array = self._array("DLPack")
        if self.requires_grad:
            raise BufferError(
                f"Exporting this tensor ({self._type}) would drop its gradient. "
                "Call .detach() if that is meant."
            )
        if copy is False:
            raise BufferError(
                "A tensor's value is immutable, so DLPack gets a copy. Leave out copy=False, or "
                "take a read-only view with np.asarray(x, copy=False)."
            )
        exported = np.array(array, order="C")
        return exported.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU
