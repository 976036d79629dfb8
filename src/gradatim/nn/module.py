"""Modules and their parameters."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from gradatim.core import dtypes
from gradatim.core.context import eagerly, no_grad, recorder
from gradatim.core.conversion import as_tensor, make_leaf, to_tensor
from gradatim.core.foreign import lacks
from gradatim.core.interrupts import completely
from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.core.views import outdate
from gradatim.guards.calls import selected
from gradatim.guards.kinds import SCALARS
from gradatim.ir import DType
from gradatim.nn.compiled import CompiledModule, uncompiled

_DEVICES = "For a device, use gd.jit(fn, backend=..., device=...)."


class Parameter(Tensor):
    """A leaf that needs a gradient, and that modules find. It is made eagerly, even in a trace."""

    __slots__ = ()

    def __new__(cls, data: Any, dtype: Any = None) -> Self:
        if isinstance(data, Tensor) and data._home is not None:
            data = data._home.concrete(data)
        with eagerly():
            tensor: Any = to_tensor(data, dtype)
            make_leaf(tensor)
        tensor.__class__ = cls
        parameter: Self = tensor
        return parameter

    def __init__(self, data: Any, dtype: Any = None) -> None:
        pass


class IncompatibleKeys(NamedTuple):
    """The names that `load_state_dict` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


@lacks(
    {
        "add_module add_sublayer register_parameter": "Assign it to an attribute.",
        "apply children named_children sublayers": "Loop over modules() or named_modules().",
        "cpu cuda double float": f"Use to(dtype). {_DEVICES}",
        "requires_grad_": "Set stop_gradient on each of parameters().",
        "set_state_dict": "Use load_state_dict.",
    }
)
class Module(Stateful):
    """Subclass it, keep parameters and modules in attributes, and define `forward`."""

    training = True
    _buffer_names: tuple[str, ...] = ()
    #: For a layer that may have no tensor to show its dtype.
    _input_dtype: Any = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _compiled_as(self, compiled: Any) -> Any:
        return CompiledModule(compiled)

    def __setattr__(self, name: str, value: Any) -> None:
        plain = isinstance(value, Tensor | np.ndarray) and not isinstance(value, Parameter)
        if plain and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and a plain value in its place "
                "would be neither trained nor saved. Write to it with copy_ under gd.no_grad(), "
                "assign a Parameter, or use gd.func.functional_call."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        lines = [
            f"\n  {name}: {value._type if isinstance(value, Tensor) else type(value).__name__}"
            for name, value in self._members()
            if name
        ]
        return f"{type(self).__name__}({''.join(lines)}" + ("\n)" if lines else ")")

    def _members(self) -> Iterator[tuple[str, Any]]:
        """Yield each module and parameter inside, once, with its dotted name."""
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self)]
        while pending:
            name, value = pending.pop()
            value = uncompiled(value)
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, set | frozenset):
                raise TypeError(
                    f"{type(self).__name__}.{name} is a set, whose parameters have no names to be "
                    "saved by. Keep them in a list or a dict."
                )
            if isinstance(value, Module | Parameter):
                yield name, value
            entries = _entries(value)
            # A compiled function that asks this needn't be traced again as a count or a log grows.
            keys = selected(entries, _keys_to_members)
            pending += [(_dotted(name, key), entries[key]) for key in reversed(keys)]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Return each parameter in attributes and in the containers there, with its name, once."""
        return [(name, value) for name, value in self._members() if isinstance(value, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Return the parameters, in the order of `named_parameters`."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """Return this module, named "", and each one inside it, once."""
        return [(name, value) for name, value in self._members() if isinstance(value, Module)]

    def modules(self) -> list[Module]:
        """Return the modules, in the order of `named_modules`."""
        return [module for _, module in self.named_modules()]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Return each buffer of this module and of those inside it, with its name."""
        return [(name, x) for name, x in live_state(self).items() if not isinstance(x, Parameter)]

    def register_buffer(self, name: str, tensor: Any) -> None:
        """Keep a copy of `tensor` as the attribute `name`: state that is saved but not trained."""
        if isinstance(tensor, Tensor) and tensor._home is not None:
            tensor = tensor._home.concrete(tensor)
        with eagerly():
            setattr(self, name, None if tensor is None else to_tensor(tensor))
        self._buffer_names = tuple(dict.fromkeys([*self._buffer_names, name]))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the present value of each parameter and buffer, by name."""
        return {name: tensor.detach() for name, tensor in live_state(self).items()}

    def _reached_by(self, name: object) -> object:
        """Return what a dotted name leads to, or `None`."""
        value: object = self
        for part in str(name).split("."):
            value = uncompiled({str(key): item for key, item in _pairs(_entries(value))}.get(part))
        return value

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Take the values in `state`. If any name or shape doesn't fit, nothing changes.

        A shared tensor may go by any of its names. Unless `strict`, only some names need match, and
        the result lists the others.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict: expected a dict, got {type(state).__name__}.")
        own = live_state(self)
        names = {id(tensor): name for name, tensor in own.items()}
        targets = {
            key: key if key in own else names.get(id(self._reached_by(key))) for key in state
        }
        found = set(targets.values())
        missing = [name for name in own if name not in found]
        unknown = [key for key, name in targets.items() if not name]
        problems = [f"{name} is missing" for name in missing]
        problems += [f"{key} is unknown" for key in unknown]
        if not strict and any(found):
            problems = []
        elif not strict and problems:
            problems = ["no name matches, so nothing would be loaded", *problems]
        values: dict[str, Tensor] = {}
        for key, name in targets.items():
            if name is None:
                continue
            try:
                value = as_tensor(state[key], own[name].dtype)
            except (TypeError, ValueError):
                problems.append(f"{key} is no array of {own[name].dtype}")
                continue
            if value.shape != own[name].shape:
                problems.append(f"{key} has the shape {value.shape}, not {own[name].shape}")
            elif values.setdefault(name, value) is not value and not _equal(values[name], value):
                problems.append(f"{name} is shared, and has another value as {key}")
        if problems:
            raise ValueError(
                f"load_state_dict: this is not the state of this {type(self).__name__}: "
                f"{'; '.join(problems)}."
            )

        @no_grad
        def write() -> None:
            for name, value in values.items():
                own[name].copy_(value)

        completely(write)
        return IncompatibleKeys(missing, unknown)

    def zero_grad(self) -> None:
        """Set `.grad` of each parameter to `None`."""
        for parameter in self.parameters():
            parameter.clear_grad()

    def to(self, dtype: Any) -> Self:
        """Convert the floating-point parameters and buffers in place. Complex ones stay complex.

        >>> gd.nn.Linear(2, 1).to("float32").weight.dtype.name
        'float32'
        """
        try:
            real = dtypes.as_dtype(dtype)
        except TypeError:
            real = None
        if real is None or real.kind != "f":
            raise TypeError(f"to: expected float32 or float64, got {dtype!r}. {_DEVICES}")
        kinds = {"f": real, "c": dtypes.complex_of(real)}
        for tensor in live_state(self).values():
            if (wanted := kinds.get(tensor.dtype.kind, tensor.dtype)) != tensor.dtype:
                _convert(tensor, wanted)
        for module in self.modules():
            if module._input_dtype is not None:
                module._input_dtype = real
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and on all inside it."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Clear `training` on this module and on all inside it."""
        return self.train(False)


def _convert(tensor: Tensor, dtype: DType) -> None:
    """Change the dtype of the tensor itself, which optimisers and other modules may hold."""
    if recorder.get():
        raise RuntimeError("to: a module can't be converted while it is traced. Do that outside.")
    new, step, grad = to_tensor(tensor, dtype), tensor._step or tensor._parked, tensor._grad
    trained = tensor.requires_grad
    outdate(tensor)
    tensor._value, tensor._type, tensor._step, tensor._parked = new._value, new._type, None, None
    tensor._grad = None if grad is None else to_tensor(grad, dtype)
    if step and step.rule is None:
        make_leaf(tensor)
        assert tensor._step is not None
        tensor._step.noted().hooks = step.noted().hooks
        tensor.requires_grad = trained


def _dotted(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


_MEMBERS = (Module, Parameter, CompiledModule)
_DATA = SCALARS | {Tensor, np.ndarray, np.float64, np.float32}


def _entries(value: Any) -> Any:
    """Return a dictionary or a sequence of what lies in `value`."""
    if isinstance(value, dict | list | tuple | deque):
        return value
    if isinstance(value, Module | SimpleNamespace):
        return vars(value)
    if isinstance(value, Parameter | type) or not dataclasses.is_dataclass(value):
        return ()
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _pairs(entries: Any) -> Iterable[tuple[Any, Any]]:
    return entries.items() if isinstance(entries, dict) else enumerate(entries)


def _keys_to_members(entries: Any) -> tuple[Any, ...]:
    """Return the keys of the entries that are modules or parameters, or that hold any."""
    keys = []
    for key, item in entries.items() if isinstance(entries, dict) else enumerate(entries):
        if type(item) not in _DATA and (isinstance(item, _MEMBERS) or _holds_members(item)):
            keys.append(key)
    return tuple(keys)


def _holds_members(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, _MEMBERS):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            entries = value if isinstance(value, set | frozenset) else _entries(value)
            entries = entries.values() if isinstance(entries, dict) else entries
            pending += () if _DATA.issuperset(map(type, entries)) else entries
    return False


def _equal(a: Tensor, b: Tensor) -> bool:
    return np.array_equal(a.numpy(), b.numpy(), equal_nan=True)


def live_state(module: Module) -> dict[str, Tensor]:
    """Return the parameters and buffers themselves, by name."""
    state: dict[str, Tensor] = {}
    for name, value in module._members():
        if isinstance(value, Parameter):
            state[name] = value
            continue
        for key in value._buffer_names:
            buffer = getattr(value, key, None)
            if isinstance(buffer, Tensor):
                state[_dotted(name, key)] = buffer
            elif buffer is not None:
                raise TypeError(
                    f"The buffer {_dotted(name, key)} has been replaced by a "
                    f"{type(buffer).__name__}. Write to it with copy_, or assign a tensor."
                )
    return state
