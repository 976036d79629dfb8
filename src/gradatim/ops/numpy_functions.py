"""What NumPy's functions and SciPy's ufuncs do when they are given a tensor.

Each calls the operator that has one of its names, under NumPy's conventions. Without one, or with
an argument that the operator refuses, NumPy does the work, and converting a tensor raises if it
needs a gradient.
"""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gradatim.core.context import recorder
from gradatim.core.conversion import as_tensor
from gradatim.core.subclasses import check_plain
from gradatim.core.tensor import Tensor
from gradatim.ops.numpy_conventions import CONVENTIONS

Function: TypeAlias = Callable[..., Any]
_Call: TypeAlias = tuple[list[Any], dict[str, Any]]

_MIRRORS = {
    "numpy.linalg": "gradatim.linalg",
    "numpy.fft": "gradatim.fft",
    "scipy.special": "gradatim.special",
}
#: Older names of NumPy's that are not the very same function as the newer ones.
_SYNONYMS = {"amax": "max", "amin": "min", "around": "round", "fix": "trunc"}
_KEYWORDS = {"ddof": "correction", "a_min": "min", "a_max": "max"}
_UFUNC_METHODS: dict[str, dict[np.ufunc, str]] = {
    "reduce": {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"},
    "accumulate": {np.add: "cumsum", np.multiply: "cumprod"},
}
#: Each with the name of the argument that it writes to.
_WRITERS: dict[Function, str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
_REFUSALS = (TypeError, ValueError)


class Counterparts:
    """Finds and calls the operator for a foreign function. `operators` mirrors NumPy itself."""

    def __init__(self, operators: Mapping[str, Function]) -> None:
        self._operators = operators
        self._found: dict[Function, Function | None] = {}

    def _of(self, function: Function) -> Function | None:
        if function not in self._found:
            ours = self._search(function)
            if ours and function in CONVENTIONS:
                ours = functools.partial(CONVENTIONS[function], ours)
            self._found[function] = ours
        return self._found[function]

    def _search(self, function: Function) -> Function | None:
        mirrors = {"numpy": self._operators}
        for theirs, name in _MIRRORS.items():
            module = importlib.import_module(name)
            mirrors[theirs] = {name: getattr(module, name) for name in module.__all__}
        # The two have some functions under one name, such as i0 and log1p.
        special = mirrors["scipy.special"]
        mirrors["numpy"] = {**special, **self._operators}
        mirrors["scipy.special"] = {**self._operators, **special}
        for theirs, ours in mirrors.items():
            members = vars(sys.modules[theirs]) if theirs in sys.modules else {}
            names = [_SYNONYMS.get(name, name) for name, f in members.items() if f is function]
            # np.transpose is np.permute_dims, but only the first name says that axes are optional.
            for name in sorted(names, key=lambda name: name != function.__name__):
                if name in ours:
                    return ours[name]
        return None

    def ufunc(self, ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Do `Tensor.__array_ufunc__`."""
        if method == "at" and isinstance(args[0], Tensor):
            raise TypeError(
                f"np.{ufunc.__name__}.at can't write to a tensor. Assign to it instead."
            )
        ours = self._of(ufunc)
        if ours and method == "__call__" and (not kwargs or _takes(ours, args, kwargs)):
            try:
                return ours(*args, **kwargs)
            except _REFUSALS as refusal:
                return _instead(refusal, ufunc, args, kwargs)
        if ours and method == "outer" and not kwargs:
            a, b = map(as_tensor, args)
            return ours(a.reshape(a.shape + (1,) * b.ndim), b)
        name = _UFUNC_METHODS.get(method, {}).get(ufunc)
        if name and kwargs.keys() <= {"axis", "keepdims"}:
            try:
                return self._operators[name](*args, **{"axis": 0} | kwargs)
            except _REFUSALS as refusal:
                return _instead(refusal, getattr(ufunc, method), args, kwargs)
        return _on_arrays(getattr(ufunc, method), args, kwargs)

    def function(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Do `Tensor.__array_function__`."""
        if len(args) == 1 and not kwargs:
            if function in (np.shape, np.ndim, np.size):
                return getattr(args[0], function.__name__)
            if function in (np.iscomplexobj, np.isrealobj):
                return function(np.empty(0, args[0].dtype))
            if function is np.copy:
                return args[0].copy()
            if function is np.where:
                return self._operators["nonzero"](*args)
        target = args[0] if args else kwargs.get(_WRITERS.get(function, ""))
        if function in _WRITERS and isinstance(target, Tensor):
            name = function.__name__
            raise TypeError(f"np.{name} can't write to a tensor. Assign to it instead.")
        ours = self._of(function)
        if ours:
            positional, named = _translated(function, ours, args, kwargs)
            if _takes(ours, positional, named):
                try:
                    return ours(*positional, **named)
                except _REFUSALS as refusal:
                    return _instead(refusal, function, args, kwargs)
        return _on_arrays(function, args, kwargs)


_cached_signature = functools.cache(inspect.signature)


def _signature(function: Function) -> inspect.Signature | None:
    """Return the signature of a foreign function. Some of those written in C have none."""
    try:
        return _cached_signature(function)
    except ValueError:
        return None


def _takes(function: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        _cached_signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _translated(theirs: Function, ours: Function, args: Any, kwargs: dict[str, Any]) -> _Call:
    """Keep operands in their places, whatever they are called, and name all the options."""
    source, target = _signature(theirs), _cached_signature(ours)
    if source is None:
        return list(args), kwargs
    given = source.bind(*args, **kwargs).arguments
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for name, parameter in source.parameters.items():
        value, default = given.get(name, parameter.default), parameter.default
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += given.get(name, ())
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= given.get(name, {})
        elif default is parameter.empty or (
            parameter.kind is parameter.POSITIONAL_ONLY and name in given and name != "axis"
        ):
            positional.append(value)
        elif value is not default and not (isinstance(value, str) and value == default):
            named[name if name in target.parameters else _KEYWORDS.get(name, name)] = value
    return positional, named


def _as_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_arrays, value))
    return np.asarray(value) if isinstance(value, Tensor) else value


def _instead(refusal: Exception, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return NumPy's answer for what an operator refused, if it has one and no gradient is lost."""
    if recorder.get() is None:
        with contextlib.suppress(*_REFUSALS):
            # NumPy itself may ignore a mask.
            check_plain([*args, *kwargs.values()])
            return _on_arrays(function, args, kwargs)
    raise refusal


def _on_arrays(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    signature = _signature(function)
    by_name = signature and "out" in signature.parameters and "out" not in kwargs
    given = signature.bind_partial(*args).arguments if signature and by_name else kwargs
    outputs = given.get("out")
    if any(isinstance(out, Tensor) for out in (outputs if type(outputs) is tuple else [outputs])):
        raise TypeError("NumPy can't write to a tensor through out=. Use copy_ on the result.")
    return function(*_as_arrays(args), **{key: _as_arrays(arg) for key, arg in kwargs.items()})
