"""Errors for the habits of PyTorch, Paddle and JAX, which say how the same is written here."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=type)

_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}

_DEVICES = "Use x.astype(dtype) for a dtype, and gd.jit(fn, backend=..., device=...) for a device."

# In these tables, names that have one remedy share a key.
FUNCTIONS = {
    "array tensor as_tensor from_numpy": "Use gd.to_tensor(data).",
    "autograd": "Use gd.grad, gd.PyLayer or gd.func.",
    "cat": "Use gd.concat.",
    "clamp": "Use gd.clip.",
    "cuda device set_device": "Use gd.jit(fn, backend=..., device=...).",
    "enable_static": "Record inside gd.static.program_guard, which needs no switch.",
    "hessian jacfwd jacobian jacrev jvp value_and_grad vjp vmap": "Use gd.func.{name}.",
    "lax": "Use Python's loops, gd.where and gd.func.stop_gradient.",
    "logsumexp": "Use gd.special.logsumexp.",
    "manual_seed": "Use gd.seed.",
    "norm": "Use gd.linalg.norm.",
    "optimizer": "Use gd.optim.",
    "rand": "Use gd.random.uniform(0, 1, shape).",
    "randn": "Use gd.random.normal(0, 1, shape).",
    "relu sigmoid softmax": "Use gd.nn.functional.{name}.",
    "unsqueeze": "Use gd.expand_dims.",
}

TENSOR_MEMBERS = {
    "add_ div_ mul_ sub_": "Use +=, -=, *= or /=, under gd.no_grad() for a parameter.",
    "at": "Write x[i] = v, to x.copy() if x is to stay as it is.",
    "cast cpu cuda double float to": _DEVICES,
    "clamp": "Use x.clip(low, high).",
    "clear_gradient": "Use x.clear_grad().",
    "clone": "Use x.copy().",
    "data": "Read x.detach(), or write with x.copy_(value) under gd.no_grad().",
    "dim": "Use x.ndim.",
    "expand": "Use x.broadcast_to(shape).",
    "fill_ set_value zero_": "Use x.copy_(value), under gd.no_grad() for a parameter.",
    "norm": "Use gd.linalg.norm(x).",
    "numel": "Use x.size.",
    "permute": "Use x.transpose(axes).",
    "retain_grad": "Use x.retain_grads().",
    "t": "Use x.T.",
    "unsqueeze": "Use x.expand_dims(axis).",
    "view": "Use x.reshape(shape).",
}


def _by_name(remedies: Mapping[str, str]) -> dict[str, str]:
    return {
        name: remedy.format(name=name)
        for names, remedy in remedies.items()
        for name in names.split()
    }


def absent(owner: str, name: str, remedies: Mapping[str, str]) -> AttributeError:
    """Return the error for a missing attribute, with its remedy if it has one."""
    remedy = _by_name(remedies).get(name)
    return AttributeError(f"{owner} has no attribute {name!r}" + (f". {remedy}" if remedy else ""))


def module_lacks(module: str, remedies: Mapping[str, str]) -> Callable[[str], Any]:
    """Return the `__getattr__` of a module that gives these remedies for names it doesn't have."""

    def missing(name: str) -> Any:
        raise absent(f"module {module!r}", name, remedies)

    return missing


class _Absent:
    """An attribute that raises. Unlike `__getattr__`, it doesn't slow the look-up of others."""

    def __init__(self, home: type, name: str, remedy: str) -> None:
        self._home, self._name, self._remedy = home, name, remedy
        self.__doc__ = f"Absent. {remedy}"

    def __get__(self, instance: Any, owner: type) -> Any:
        # A mixin later among the bases may have the name.
        later: Any = super(self._home, owner if instance is None else instance)
        if hasattr(later, self._name):
            return getattr(later, self._name)
        raise absent(f"{owner.__name__!r} object", self._name, {self._name: self._remedy})


class _AbsentSlot(_Absent):
    """The same, for a class whose instances take no new attributes."""

    def __set__(self, instance: Any, value: Any) -> None:
        self.__get__(instance, type(instance))


def lacks(remedies: Mapping[str, str]) -> Callable[[C], C]:
    """Have a class give these remedies for names that it doesn't have. Subclasses may use them."""

    def decorate(cls: C) -> C:
        kind = _Absent if cls.__dictoffset__ else _AbsentSlot
        for name, remedy in _by_name(remedies).items():
            assert not hasattr(cls, name), name
            setattr(cls, name, kind(cls, name, remedy))
        return cls

    return decorate


def check_keywords(name: str, given: Mapping[str, Any], own: Container[str] = ()) -> None:
    """Raise at a keyword of another library, unless the function has it as its `own`."""
    for keyword in given:
        if keyword in _KEYWORDS and keyword not in own:
            raise TypeError(
                f"{name}: there is no argument {keyword}. It is called {_KEYWORDS[keyword]} here."
            )


def refuses_dim(function: Callable[P, R]) -> Callable[P, R]:
    """Have a function that is no operator itself say, as operators do, that `dim` is `axis`."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        check_keywords(function.__name__, kwargs)
        return function(*args, **kwargs)

    return call


def refuses_functions(grad: Callable[P, R]) -> Callable[P, R]:
    """Have `gd.grad` point to `gd.func.grad` when it is called as JAX's is."""

    @functools.wraps(grad)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if args and callable(args[0]):
            raise TypeError(
                "grad: the outputs must be tensors, got a function. Call it first, or use "
                "gd.func.grad, which turns a function into its gradient."
            )
        return grad(*args, **kwargs)

    return call
