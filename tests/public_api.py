"""List the public names with their signatures. Run it (`make api`) to renew `public_api.txt`."""

import importlib
import inspect
import types
from pathlib import Path

import numpy as np

import gradatim as gd

SNAPSHOT = Path(__file__).with_suffix(".txt")
#: Classes whose objects public functions return, though users never name them.
RETURNED = {
    "gd.jit(...)": "tracing.jit.CompiledFunction",
    "gd.jit(...).program(...)": "ir.program.Program",
    "gd.static.Program().ops[0]": "ir.program.Operation",
    "gd.optim.Adam(...).param_groups[0]": "optim.groups.Group",
    "gd.Tensor.register_hook(...)": "core.tape.HookHandle",
    "gd.PyLayer:ctx": "eager.pylayer.PyLayerContext",
    "gd.__array_namespace_info__()": "ops.data_types.NamespaceInfo",
}
#: Their members are listed once, and not again for each subclass.
_LISTED_BASES = (gd.Tensor, gd.nn.Module)
_NOT_INTERFACE = {"__init__", "__new__", "__init_subclass__", "__class_getitem__", "__set_name__"}
_NOT_INTERFACE |= {"__reduce__", "__getstate__", "__setstate__", "__repr__", "__str__"}
_NOT_INTERFACE |= {"__annotate__", "__annotate_func__", "__replace__", "__post_init__"}
_NOT_INTERFACE |= {"__setattr__", "__delattr__", "__hash__", "__get__", "__copy__", "__deepcopy__"}


class _Shown(str):
    __repr__ = str.__str__


def _default(value):
    if isinstance(value, types.FunctionType):
        return _Shown(value.__name__)
    if isinstance(value, np.dtype):
        return _Shown(value.name)
    return _Shown("<unset>") if type(value) is object else value


def _signature(function):
    parameters = [
        p.replace(annotation=p.empty, default=_default(p.default))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _members(name, kind):
    inherited = [base for base in kind.__mro__[1:] if base in _LISTED_BASES]
    ours = [base for base in kind.__mro__ if base.__module__.startswith("gradatim")]
    ours = [base for base in ours if not any(issubclass(b, base) for b in inherited)]
    keys = {key for base in ours for key in vars(base) if hasattr(kind, key)}
    keys.update(key for base in ours for key in inspect.get_annotations(base))
    for key in sorted(keys - _NOT_INTERFACE):
        member = getattr(kind, key, None)
        method = isinstance(member, types.FunctionType | types.MethodType)
        if not key.startswith("_") or (method and key.endswith("__")):
            yield f"{name}.{key}{_signature(member) if method else ''}"


def _lines(name, value):
    if isinstance(value, types.ModuleType):
        for key in sorted(value.__all__):
            yield from _lines(f"{name}.{key}", getattr(value, key))
    elif isinstance(value, type):
        made = isinstance(value.__init__, types.FunctionType)
        bases = [f" < {base.__name__}" for base in value.__mro__[1:] if base in _LISTED_BASES]
        yield name + (_signature(value) if made else "()") + "".join(bases)
        yield from _members(name, value)
    else:
        yield name + (_signature(value) if callable(value) else "")


def listing():
    """Return a line for each name in an `__all__`, and for each public member of a class."""
    lines = list(_lines("gd", gd))
    lines += _lines("gradatim.torch", importlib.import_module("gradatim.torch"))
    for name, path in RETURNED.items():
        module, _, kind = path.rpartition(".")
        lines += _members(name, getattr(importlib.import_module(f"gradatim.{module}"), kind))
    return lines


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(listing()) + "\n", encoding="utf-8")
