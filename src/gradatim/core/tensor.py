"""The array that users hold."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from gradatim.core.context import grad_enabled, recorder, user_line
from gradatim.core.devices import CPU, check_device
from gradatim.core.exits import Exits
from gradatim.core.methods import Methods, table
from gradatim.core.recorder import Recorder
from gradatim.core.tape import HookHandle, Notes, Step
from gradatim.ir import Array, DType, Node, Shape, Type, array_type

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
# NumPy allows 64 axes.
_REVERSED_AXES = [tuple(reversed(range(ndim))) for ndim in range(65)]


@dataclass(slots=True)
class View:
    """How a view is found. `base` is a view itself only if it has a history of its own."""

    base: Tensor
    #: The `links.Link`s that lead from it to the view.
    path: tuple[Any, ...]
    #: The history of the base that the view's own comes from.
    seen: Step | None


class Views(dict[int, "weakref.ref[Tensor]"]):
    """The views of one tensor that are alive and not stale, by their ids."""

    #: Whether its array has been written to in place, so that small views shouldn't share it.
    written = False

    def add(self, view: Tensor) -> None:
        key = id(view)
        self[key] = weakref.ref(view, partial(self.pop, key))


class Tensor(Methods["Tensor"], Exits):
    """An array that can keep its history. Make one with `gd.to_tensor`.

    A write gives the tensor and its views a new value, and leaves the old one whole for whatever
    saved it.
    """

    __slots__ = (
        "__weakref__",
        "_grad",
        "_home",
        "_parked",
        "_step",
        "_type",
        "_value",
        "_view",
        "_views",
    )

    _value: Any  # an array, or a node while `_home` records
    _type: Type
    _step: Step | None  # None while it needs no gradient
    _parked: Step | None  # the step that `stop_gradient` has set aside
    _grad: Tensor | None
    _view: View | None  # how it was taken from another
    _views: Views | None  # those taken from it
    _home: Recorder | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Tensor is not called directly. Use gd.to_tensor(data).")

    def _local(self) -> Tensor:
        """Return the tensor that holds this one's state in the current trace, if there is one."""
        current = recorder.get()
        if current is self._home:
            return self
        if current is None:
            raise outlived(self)
        local: Tensor = current.local(self)
        return local

    def _alias(self) -> Tensor:
        """Return another tensor with this one's present value and history."""
        return wrap(self._value, self._type, self._step, self._home)

    def _take(self, new: Tensor) -> None:
        """Rebind this local tensor to a new value. Under `no_grad` it keeps its history."""
        if grad_enabled.get():
            self._take_history(new._step)
            self._value = new._value
        else:
            self._value = self._home.rewritten(self, new._value) if self._home else new._value

    def _take_history(self, step: Step | None) -> None:
        keeps_grad = self._step and self._step.notes and self._step.notes.owner
        self._step = step
        if step:
            self._parked = None
            if keeps_grad:
                self.retain_grads()
        elif self._parked and self._parked.rule:
            # The history that was set aside is the old value's.
            self._parked = None

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self._type.shape)

    @property
    def size(self) -> int:
        return self._type.size

    @property
    def itemsize(self) -> int:
        return self._type.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._type.size * self.itemsize

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        result: Tensor = table.permute_dims(self, _REVERSED_AXES[len(self._type.shape)])
        return result

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        result: Tensor = table.matrix_transpose(self)
        return result

    @property
    def real(self) -> Tensor:
        result: Tensor = table.real(self)
        return result

    @property
    def imag(self) -> Tensor:
        result: Tensor = table.imag(self)
        return result

    @property
    def device(self) -> str:
        return CPU

    def to_device(self, device: Any, /, *, stream: Any = None) -> Self:
        """Return this tensor, as `device` can only be its own."""
        check_device("to_device", device)
        if stream is not None:
            raise ValueError(f"to_device: the CPU has no streams, got {stream!r}.")
        return self

    @property
    def requires_grad(self) -> bool:
        """Whether results computed from this tensor keep their history."""
        return self._local()._step is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        tensor = self._local()
        if tensor._home:
            tensor._home.require_tape("set stop_gradient")
        if bool(required) == (tensor._step is not None):
            return
        if required and tensor._parked is None:
            table.make_leaf(tensor)
        else:
            tensor._step, tensor._parked = tensor._parked, tensor._step
            step = tensor._step or tensor._parked
            assert step is not None
            step.noted().frozen = not required

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def stop_gradient(self) -> bool:
        """The opposite of `requires_grad`. Setting it cuts the graph at this tensor."""
        return not self.requires_grad

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        self.requires_grad = not stop

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor has no history."""
        step = self._local()._step
        return step is None or step.rule is None

    @property
    def grad(self) -> Tensor | None:
        """The gradient that backward passes have added up, or `None`."""
        tensor = self._local()
        if tensor._home:
            tensor._home.reads_grad(tensor)
        return tensor._grad

    @grad.setter
    def grad(self, gradient: Tensor | Array | None) -> None:
        tensor = self._local()
        value = None if gradient is None else table.to_tensor(gradient)
        if value is not None and value._type is not tensor._type:
            raise ValueError(f"grad: expected {tensor._type}, like the tensor, got {value._type}.")
        tensor._set_grad(value)

    def _set_grad(self, gradient: Tensor | None) -> None:
        if self._home:
            self._home.writes_grad(self)
        self._grad = gradient

    def clear_grad(self) -> None:
        """Set `.grad` to `None`."""
        self.grad = None

    def _notes(self, action: str) -> Notes:
        step = self._local()._step
        if step is None:
            raise RuntimeError(
                f"{action}: this tensor ({self._type}) needs no gradient. "
                "Set stop_gradient = False on it, or on what it is computed from."
            )
        return step.noted()

    def retain_grads(self) -> None:
        """Have `backward` fill `.grad` of this tensor, although it is not a leaf."""
        self._notes("retain_grads").owner = weakref.ref(self._local())

    def register_hook(self, fn: Callable[[Tensor], Any]) -> HookHandle:
        """Call `fn` on each gradient for this tensor. What it returns, if anything, replaces it."""
        if not callable(fn):
            raise TypeError(f"register_hook: expected a function, got {type(fn).__name__}.")
        return self._notes("register_hook").add_hook(fn)

    def backward(
        self,
        grad_tensor: Tensor | Array | None = None,
        retain_graph: bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Add this tensor's gradient to `.grad` of every leaf behind it, or of `inputs` alone."""
        table.backward(self, grad_tensor, retain_graph, inputs)

    def copy_(self, value: Any) -> Self:
        """Give the tensor a new value, keeping its shape and dtype."""
        table.assign(self, ..., value)
        return self

    def _array(self, use: str) -> Array:
        tensor = self._local()
        if isinstance(tensor._value, Node):
            if tensor._home and (known := tensor._home.known(tensor, use)) is not None:
                return known
            raise TypeError(
                f"{user_line()}: {use} needs the value of a traced tensor ({self._type}), which "
                "isn't known until the compiled function runs. Select with gd.where, branch with "
                "gd.func.cond, loop with gd.func.while_loop, return the tensor, or name the "
                "argument in static_argnums."
            )
        array: Array = tensor._value
        return array

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise ValueError(f"The Array API versions are {_API_VERSIONS}, got {api_version!r}.")
        return sys.modules["gradatim"]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return table.numpy_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return table.numpy_function(function, args, kwargs)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A tensor with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(table.equal(self, value)._array("a test for membership").any())

    def __repr__(self) -> str:
        if self._home or recorder.get():
            return f"Tensor(traced, {self._type})"
        entries = np.array2string(self._value, separator=", ", prefix="Tensor(")
        return f"Tensor({entries}, dtype={self.dtype}, stop_gradient={self._step is None})"

    def __format__(self, spec: str) -> str:
        return format(self._only_entry("a format"), spec) if spec else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.numpy(), self.requires_grad)

    def __copy__(self) -> Tensor:
        """A leaf gives a leaf of its own. Any other tensor gives one with the same history."""
        if self.is_leaf:
            return _restore(*self.__reduce__()[1])
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.__copy__()

    def __getitem__(self, key: Any) -> Tensor:
        result: Tensor = table.getitem(self, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> None:
        table.assign(self, key, value)


_new = object.__new__


def wrap(value: Any, type: Type, step: Step | None = None, home: Recorder | None = None) -> Tensor:
    """Return a tensor for an array that nothing will write to, or for a node of `home`."""
    tensor = _new(Tensor)
    tensor._value = value
    tensor._type = type
    tensor._step = step
    tensor._home = home
    tensor._parked = tensor._grad = tensor._view = tensor._views = None
    return tensor


def compact(array: Array) -> Array:
    """Return `array`, or a copy if it would keep a much larger one alive."""
    owner = array.base
    return array.copy() if type(owner) is np.ndarray and owner.nbytes > 2 * array.nbytes else array


def outlived(tensor: Tensor) -> RuntimeError:
    """Return the error for a traced tensor that is used outside its trace."""
    return RuntimeError(
        f"{user_line()}: this tensor ({tensor._type}) was made while tracing {tensor._home}, and "
        "has no value outside that trace. Return it from the compiled function, or write it to "
        "an existing tensor with copy_."
    )


def _restore(cls: type[Tensor], array: Array, requires_grad: bool) -> Tensor:
    tensor = wrap(array, array_type(array.shape, array.dtype))
    tensor.__class__ = cls
    if requires_grad:
        table.make_leaf(tensor)
    return tensor
