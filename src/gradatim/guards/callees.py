"""What is known of particular functions whose code the watcher doesn't follow."""

import functools
import math
import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradatim.guards import kinds
from gradatim.guards.kinds import LIBRARY, name_of, role_of

#: These look at no more than the types of their arguments.
TYPES_ONLY: tuple[Any, ...] = (
    *(isinstance, issubclass, type, callable, super, globals),
    *(functools.partial, types.SimpleNamespace),
)
ABC_CHECKS = ("_abc_instancecheck", "_abc_subclasscheck")
#: These give the same answer for any number of one type.
TYPE_QUESTIONS = (isinstance, type, hasattr, np.isscalar)
#: These take a container apart, and don't look into its entries.
UNPACK: tuple[Any, ...] = (iter, next, zip, enumerate, reversed, list, tuple)

#: These only move a symbolic size about.
MOVE = (*UNPACK, len, slice, list.append, list.extend, dict.items, dict.keys, dict.values)
#: These use the methods of a `Size`.
COMBINE = (sum, math.prod, min, max, abs, divmod)
#: These give an int back as it is.
CONVERT = (int, round, operator.index, math.floor, math.ceil)
#: These can be part of a `Formula`, as can all of `math`.
COMPUTE = (*CONVERT, float, min, max, abs, pow, np.sqrt, np.log, np.exp)
#: The library's functions that take sizes, and those that also take floats made of sizes.
TAKE_SIZES = frozenset(
    (
        *("arange", "empty", "eye", "full", "identity", "linspace", "ones", "zeros"),
        *("broadcast_to", "array_split", "asarray", "repeat", "reshape", "split", "tile"),
        *("choice", "normal", "permutation", "print", "randint", "sobol", "uniform"),
        *("segment_max", "segment_sum"),
    )
)
TAKE_FLOATS = frozenset(("add", "divide", "exp", "log", "multiply", "sqrt", "subtract"))

_WARNINGS = ("warnings", "_warnings", "_py_warnings")
_TEXT = {
    "builtins": ("print",),
    "logging": ("debug", "info", "warning", "error", "critical", "exception", "log"),
    **dict.fromkeys(_WARNINGS, ("warn",)),
}
OUTPUT_MODULES = (*_WARNINGS, "pdb", "bdb", "importlib._bootstrap")


def among(callee: Any, known: Sequence[Any]) -> bool:
    """Do `in` by identity, which runs none of the user's code."""
    return any(callee is other for other in known)


def is_output(module: str, name: str) -> bool:
    """Whether nothing depends on the result of this function, so it may run while tracing only."""
    others = ("builtins.breakpoint", "logging.getLogger")
    return module in OUTPUT_MODULES or name in _TEXT.get(module, ()) or f"{module}.{name}" in others


def writes_text(callee: Any) -> bool:
    if type(callee) not in (types.FunctionType, types.BuiltinFunctionType):
        return False
    module, name, _ = name_of(callee)
    return name in _TEXT.get(module, ())


def unwrapped(callee: Any) -> Any:
    """Return the function behind any bound methods and partials."""
    while type(callee) in (functools.partial, types.MethodType):
        callee = callee.func if type(callee) is functools.partial else callee.__func__
    return callee


def runs_python(callee: Any) -> bool:
    """Whether the arguments go to code that the watcher follows."""
    if issubclass(type(callee), type):
        made = kinds.lookup(callee, "__new__")
        methods = [getattr(made, "__func__", None), kinds.lookup(callee, "__init__")]
        return kinds.native_base(callee) in (object, tuple) and any(map(kinds.is_followed, methods))
    return kinds.is_followed(callee) or kinds.is_followed(kinds.lookup(type(callee), "__call__"))


def is_built_in(callee: Any) -> bool:
    """Whether a function whose code is the library's doesn't just wrap one of the user's."""
    return type(callee) is types.FunctionType and role_of(callee.__module__) is LIBRARY
