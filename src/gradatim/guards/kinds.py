"""What kind of state an object holds, and whose code a module is."""

import collections
import contextvars
import functools
import operator
import os
import re
import sys
import types
import weakref
from typing import Any

import numpy as np

#: Followed, instruction by instruction.
USER = "user"
#: Followed too, but for its globals: the library's modules and optimisers hold users' settings.
MODEL = "model"
#: Followed when it works for the user's code.
STANDARD = "standard"
#: Not followed. Its results depend on its arguments alone.
LIBRARY = "library"
#: Likewise, but for `_IMPURE`. It may read any attribute of its arguments.
NUMERICAL = "numerical"

_MODELS = re.compile(r"gradatim\.(optim|distributed|nn(?!\.functional)|guards\.entry)")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.lru_cache(maxsize=4096)
def role_of(module: Any) -> str:
    """Return how the code of the module with this name is treated."""
    name = str(module)
    package = name.partition(".")[0]
    if package in ("gradatim", "optree", "llvmlite") and not name.startswith("gradatim.examples"):
        return MODEL if _MODELS.match(name) else LIBRARY
    if package in ("numpy", "scipy"):
        return NUMERICAL
    path = getattr(sys.modules.get(name), "__file__", None) or _STANDARD_LIBRARY
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    listed = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return STANDARD if standard and listed else USER


def is_followed(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return False
    return role_of(function.__globals__.get("__name__")) not in (LIBRARY, NUMERICAL)


_PURE = re.compile(
    r"(builtins|c?math|_?(operator|functools|collections|abc|heapq|bisect|struct|json|string|"
    r"statistics|typing|weakref|sre)|itertools|re|types|numpy|scipy|optree|gradatim)\b"
)
_IMPURE = re.compile(
    r"builtins\.(open|input|eval|exec|vars|dir|__import__)$|scipy\.(io|datasets)\."
    r"|numpy\.(load|save|genfromtxt|fromfile|fromregex|memmap|seterr|set_|lib\.format)"
    r"|numpy\.((tofile|dump)$|random\.(mtrand\.)?(seed|sample|ranf|[gs]et_bit_))"
)


def is_pure(name: str) -> bool:
    """Whether the function of this dotted name, which isn't followed, reads only its arguments."""
    return bool(_PURE.match(name)) and not _IMPURE.match(name)


SCALARS = frozenset(
    (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range)
)
_VALUES = (np.number, np.bool_, np.character, np.datetime64, np.dtype)
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_MethodOfAClass = type(re.compile("").match)
#: Native types that only hold other objects, each with the attributes that give those.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    _MethodOfAClass: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    super: ("__self__",),
}
#: Native types that show a dictionary.
VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
#: Native types whose state a guard can ask for, with the method that gives it.
GETTERS: dict[type, str] = {
    contextvars.ContextVar: "get",
    weakref.ref: "__call__",
    type(functools.cache(len)): "__call__",
}
_TRANSPARENT = (
    *(object, type, types.ModuleType, types.FunctionType, types.CellType, types.SimpleNamespace),
    *(re.Pattern, types.CodeType, types.GenericAlias, types.UnionType, np.ndarray),
    *(*SCALARS, *WRAPPERS, *VIEWS),
)
_HEAP_TYPE = 1 << 9
_NATIVE_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_bases: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def is_value(x: Any) -> bool:
    """Whether `x` is immutable, and stands for any equal one."""
    kind = type(x)
    if kind is tuple or kind is slice:
        return all(map(is_value, x if kind is tuple else (x.start, x.stop, x.step)))
    return kind in SCALARS or issubclass(kind, _VALUES)


def same(a: Any, b: Any) -> bool:
    """Whether `a` can stand for the value `b`. The text tells 0.0 from -0.0, and matches NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(b) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return bool(a == b) if type(b) in (int, str, bytes) else repr(a) == repr(b)


def native_base(kind: type) -> type:
    """Return the first class of `kind` that is not written in Python."""
    if kind not in _bases:
        _bases[kind] = next(filter(_is_native, kind.__mro__))
    return _bases[kind]


def _is_native(kind: type) -> bool:
    if kind.__module__ == "typing":  # Generic, which has no state
        return False
    return not kind.__flags__ & _HEAP_TYPE or any(
        member.__objclass__ is kind
        if type(member) in _NATIVE_MEMBERS
        else type(member) is types.BuiltinFunctionType and member.__self__ is kind
        for member in vars(kind).values()
    )


def is_transparent(kind: type) -> bool:
    """Whether all the state of such an object lies in its attributes and entries."""
    base = native_base(kind)
    return base in _TRANSPARENT or issubclass(base, (*CONTAINERS, BaseException))


def unfollowed_methods(kind: type) -> dict[str, Any]:
    """Return the special methods that a user's class takes from native code or the library."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if role_of(base.__module__) is USER and not _is_native(base):
            found.update((k, x) for k, x in vars(base).items() if str(k).startswith("__"))
    calls = {k: x for k, x in found.items() if callable(x) and k not in ("__hash__", "__new__")}
    return {k: x for k, x in calls.items() if not is_followed(getattr(x, "__func__", x))}


def is_constant(x: Any) -> bool:
    """Whether `x` is known by its identity, as code is."""
    kind = type(x)
    if kind is types.FunctionType:
        if x.__module__ == "gradatim.core.methods":  # a tensor's, which holds every operator
            return True
        home = sys.modules.get(str(x.__module__)) if not is_followed(x) else None
        published = getattr(home, "__dict__", {}).get(x.__name__) is x
        return published and role_of(x.__module__) is not USER
    if kind is types.BuiltinFunctionType:
        return isinstance(x.__self__, types.ModuleType | type | None)
    base = native_base(kind)
    if base in (type, types.ModuleType, re.Pattern, types.CodeType) or base in SCALARS:
        return True
    known = is_transparent(kind) or base in GETTERS
    return base is types.UnionType or base is types.GenericAlias or (callable(x) and not known)


def lookup(kind: type, name: str, default: Any = None) -> Any:
    """Return the attribute of a class as it is stored, without running any descriptor."""
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return default


METHODS = (types.BuiltinMethodType, _MethodOfAClass, types.MethodWrapperType)
UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType)


def name_of(callee: Any) -> tuple[str, str, list[Any]]:
    """Return the module and the name of what is called, and the object that it is bound to."""
    kind = type(callee)
    if kind is types.FunctionType:
        module = str(callee.__globals__.get("__name__"))
        # NumPy gives its functions the names of the modules that publish them.
        public = role_of(module) is role_of(callee.__module__) is NUMERICAL
        return callee.__module__ if public else module, callee.__name__, []
    if kind in UNBOUND:
        return callee.__objclass__.__module__, callee.__name__, []
    if kind in METHODS:
        owner = callee.__self__
        if isinstance(owner, types.ModuleType | None):
            return (
                str(callee.__module__ or getattr(owner, "__name__", "builtins")),
                callee.__name__,
                [],
            )
        if isinstance(owner, type) and kind is types.BuiltinMethodType:
            return native_base(owner).__module__, callee.__name__, []
        return native_base(type(owner)).__module__, callee.__name__, [owner]
    if issubclass(kind, type):
        return str(callee.__module__), callee.__name__, []
    if kind is np.ufunc or native_base(kind) is not kind:
        return kind.__module__, kind.__name__, []
    return (
        str(getattr(callee, "__module__", kind.__module__)),
        getattr(callee, "__name__", kind.__name__),
        [],
    )
