"""Random tensors. A compiled function draws anew on each call."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.context import (
    Setting,
    eagerly,
    in_vmap,
    recorder,
    repeating,
    user_line,
    with_value,
)
from gradatim.core.conversion import as_tensor, from_array
from gradatim.core.foreign import module_lacks
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.ir import Array, Node, Shape, Type, array_type
from gradatim.ir.sizes import Size, example, symbolic, unguarded
from gradatim.ops.arguments import require_kinds
from gradatim.ops.axes import has_negative, integer, normal_shape
from gradatim.ops.creation import asarray
from gradatim.ops.manipulation import broadcast_to
from gradatim.ops.operands import Operand

P = ParamSpec("P")
R = TypeVar("R")

__all__ = [
    "Generator",
    "choice",
    "get_state",
    "normal",
    "permutation",
    "randint",
    "set_state",
    "sobol",
    "uniform",
]

_REMEDIES = {
    "randperm shuffle": "Index with gd.random.permutation(n).",
    "integers": "Use gd.random.randint(low, high, shape).",
    "rand random": "Use gd.random.uniform(0, 1, shape).",
    "randn standard_normal": "Use gd.random.normal(0, 1, shape).",
}
_VERSION = 1
_ARRAYS = (list, tuple, np.ndarray)
_SOBOL_DIMENSIONS, _SOBOL_BITS = 21201, 30

#: The stream that the functions here draw from. The methods of a `Generator` put in their own.
_stream = ContextVar("stream", default=np.random.default_rng())  # noqa: B039 (shared on purpose)
#: Inside `rewinding`, the state that each stream had before its first use.
_before: ContextVar[dict[Any, Any] | None] = ContextVar("before", default=None)


@contextlib.contextmanager
def rewinding() -> Iterator[None]:
    """Afterwards, put back every stream that the block has drawn from."""
    states: dict[Any, Any] = {}
    try:
        with Setting(_before, states):
            yield
    finally:
        for stream, state in states.items():
            stream.bit_generator.state = state


def _using(stream: np.random.Generator) -> np.random.Generator:
    if (states := _before.get()) is not None:
        states.setdefault(stream, stream.bit_generator.state)
    return stream


def seed(n: int) -> None:
    """Restart the stream of random numbers, which layers' initial weights come from too."""
    state = np.random.default_rng(n).bit_generator.state
    _restart(lambda: state)


def _restart(state: Callable[[], Any]) -> None:
    """Go on from `state()`, in its turn among the draws of a compiled function."""
    stream = _stream.get()

    def restart() -> None:
        _using(stream).bit_generator.state = state()

    current = recorder.get()
    current.perform(restart) if current else restart()


def get_state() -> dict[str, Any]:
    """Return where the stream of random numbers has got to, in values that `gd.save` takes."""
    with eagerly():
        return {"version": _VERSION, **_stream.get().bit_generator.state}


def set_state(state: dict[str, Any]) -> None:
    """Go on from where the stream was when `get_state` returned `state`."""
    bits = np.random.PCG64(0)
    try:
        entries: Any = dict(state)
        newer = entries.pop("version") > _VERSION
        if not newer:
            bits.state = entries
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise ValueError(f"set_state: expected what get_state returned ({error!r}).") from None
    if newer:
        raise ValueError(
            f"set_state: this state has version {state['version']}, which is newer than this "
            f"library's {_VERSION}. Upgrade gradatim."
        )
    _restart(lambda: bits.state)


def _draw(name: str, method: Callable[..., Any], shape: int | Sequence[int], dtype: Any) -> Tensor:
    type = array_type(normal_shape(name, shape), dtypes.float_or_default(dtype))
    if type.dtype.kind != "f" or has_negative(type.shape):
        raise ValueError(
            f"{name}: expected a real floating-point dtype and no negative size, got {type}."
        )
    return _supplied(lambda generator, shape: method(generator, shape, type.dtype), type, method)


def _integers(name: str, method: Callable[..., Any], shape: int | Sequence[int]) -> Tensor:
    type = array_type(normal_shape(name, shape), p.INDEX)
    if has_negative(type.shape):
        raise ValueError(f"{name}: expected no negative size, got {type.shape}.")
    return _supplied(method, type)


def _supplied(
    method: Callable[[np.random.Generator, Shape], Any], type: Type, kind: Any = None
) -> Tensor:
    """Return a draw. Under `vmap`, `method` is given a shape with more leading axes."""
    stream = _stream.get()

    def supply(shape: Shape = type.shape, generator: Any = None) -> Any:
        """Draw. A static program passes the shape, once its feeds have settled the sizes."""
        return np.asarray(method(generator or _using(stream), example(shape)), type.dtype)

    # A loop has a generator of its own, or a formula for the distribution.
    vars(supply)["method"] = kind or method
    current = recorder.get()
    if name := repeating.get():
        raise TypeError(
            f"{user_line()}: the fwd of {name} runs after the function, so it would draw other "
            "numbers than that did. Draw outside, and pass the numbers as an argument."
        )
    if current is None and in_vmap.get():
        raise RuntimeError(
            f"{user_line()}: under vmap, a new layer or an initialiser draws once, so all the "
            "examples would get the same weights. Make a module for each outside, stack their "
            "parameters, and map gd.func.functional_call over those."
        )
    return current.supplied(supply, type) if current else from_array(supply())


def _spread(unit: Tensor, offset: Any, scale: Any) -> Tensor:
    result: Tensor = unit * scale + offset
    if result.shape != unit.shape:
        raise ValueError(
            f"The distribution's parameters give the shape {result.shape}, not {unit.shape}. "
            "They must broadcast to the shape asked for."
        )
    return result.astype(unit.dtype)


def uniform(low: Operand, high: Operand, shape: int | Sequence[int], dtype: Any = None) -> Tensor:
    """Return numbers drawn evenly from between `low` and `high`."""
    unit = _draw("uniform", np.random.Generator.random, shape, dtype)
    low, high = (as_tensor(np.asarray(x)) if isinstance(x, _ARRAYS) else x for x in (low, high))
    return _spread(unit, low, high - low)


def normal(mean: Operand, std: Operand, shape: int | Sequence[int], dtype: Any = None) -> Tensor:
    """Return numbers drawn from a normal distribution."""
    if not isinstance(std, Tensor) and np.any(np.less(int(std) if symbolic(std) else std, 0)):  # type: ignore[arg-type]
        raise ValueError(f"normal: std must not be negative, got {std}.")
    return _spread(_draw("normal", np.random.Generator.standard_normal, shape, dtype), mean, std)


class _OnHost(p.Primitive):
    """Integers that `function` makes of a draw, which comes last and has their shape.

    It runs on NumPy in every mode, so that it can refuse values that are only known in a call.
    """

    differentiable = False

    def result_type(self, *types: Type, **params: Any) -> Type:
        return array_type(types[-1].shape, p.INDEX)

    def evaluator(self, *types: Type, **params: Any) -> Callable[..., Array]:
        return functools.partial(params["function"], *params["options"])

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        pairs = zip(args, node.args, strict=True)
        return self(*[p.broadcast(x, shape=(size, *old.shape)) for x, old in pairs], **node.params)


_on_host_p = _OnHost("random_integers")


@operator
def _on_host(a: Tensor, draw: Tensor, function: Any, options: tuple[int, ...] = ()) -> Tensor:
    return emit(_on_host_p, a, draw, function=function, options=options)


def _below(span: Array, bits: Array) -> Array:
    if (span < 1).any():
        raise ValueError("randint: high must be above low, and by less than 2**63.")
    result: Array = bits % span
    return result


def randint(low: Operand, high: Operand, shape: int | Sequence[int]) -> Tensor:
    """Return int64 numbers drawn evenly from `low` up to but not including `high`.

    >>> gd.random.randint(3, 4, 2).tolist()
    [3, 3]
    """
    ends: Any = low, high
    if all(isinstance(x, int | np.integer | Size) for x in ends) and not unguarded(ends):
        if not -(2**63) <= ends[0] < ends[1] <= 2**63:
            raise ValueError(
                f"randint: high must be above low, within int64. Got {low} and {high}."
            )
        return _integers("randint", lambda g, shape: g.integers(*example(ends), shape), shape)
    first, last = asarray(low), asarray(high)
    require_kinds("randint", first, "iu")
    require_kinds("randint", last, "iu")
    bits = _integers("randint", lambda g, shape: g.integers(0, 2**63, shape), shape)
    first, last = first.astype(p.INDEX), last.astype(p.INDEX)
    return first + _on_host(broadcast_to((last - first) * (last > first), bits.shape), bits, _below)


def _count(name: str, what: str, value: Any) -> int:
    count: int = value if symbolic(value) and not unguarded(value) else integer(name, what, value)
    if count < 0:
        raise ValueError(f"{name}: {what} must be at least 0, got {count}.")
    return count


def _distinct(n: int, generator: np.random.Generator, shape: Shape) -> Array:
    draws = np.empty(shape, p.INDEX)
    for index in np.ndindex(shape[:-1]):
        draws[index] = generator.choice(example(n), shape[-1], replace=False)
    return draws


def permutation(n: int) -> Tensor:
    """Return the numbers below `n` in a random order.

    >>> sorted(gd.random.permutation(3).tolist())
    [0, 1, 2]
    """
    return _integers("permutation", _shuffled, [n])


def _shuffled(generator: np.random.Generator, shape: Shape) -> Array:
    return generator.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)


def _relative(weights: Array, least: int) -> Array:
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("choice: p must be finite and not negative.")
    if (np.count_nonzero(weights, axis=-1) < least).any():
        raise ValueError(f"choice: p must have at least {least} entries above zero.")
    relative: Array = weights / weights.max(axis=-1, keepdims=True).astype(float)
    return relative


def _with_replacement(weights: Array, unit: Array) -> Array:
    sums, draws = np.cumsum(_relative(weights, 1), axis=-1), np.empty(unit.shape, p.INDEX)
    for index in np.ndindex(unit.shape[:-1]):
        draws[index] = np.searchsorted(sums[index] / sums[index][-1], unit[index], "right")
    return draws


def _by_arrival(count: int, weights: Array, waits: Array) -> Array:
    """Race exponential clocks, which is the same as drawing in turn without replacement."""
    with np.errstate(divide="ignore"):
        times = np.log(waits) - np.log(_relative(weights, count))
    # Only the first `count` are read, so the rest need no order.
    order = np.argpartition(times, count - 1, axis=-1)
    first = order[..., :count]
    first[...] = np.take_along_axis(first, np.take_along_axis(times, first, -1).argsort(), -1)
    return order


def choice(
    n: int, size: int | Sequence[int], p: Operand | None = None, replace: bool = True
) -> Tensor:
    """Return indices below `n`, drawn evenly or in proportion to the `n` weights `p`.

    >>> gd.random.choice(3, 2, p=[0, 0, 5]).tolist()
    [2, 2]
    """
    n, shape = _count("choice", "n", n), normal_shape("choice", size)
    count = math.prod(_count("choice", "size", entry) for entry in shape)
    if count > n and not (replace and n):
        raise ValueError(f"choice: can't take {count} of {n} entries with replace={replace}.")
    if p is None or not count:
        if replace:
            return randint(0, max(n, 1), shape)
        return _integers("choice", functools.partial(_distinct, n), count).reshape(shape)
    weights = as_tensor(p).detach()
    require_kinds("choice", weights, "biuf")
    if weights.shape != (n,):
        raise ValueError(f"choice: p must have the shape {(n,)}, got {weights.shape}.")
    if replace:
        unit = _draw("choice", np.random.Generator.random, count, "float64")
        return _on_host(weights, unit, _with_replacement).reshape(shape)
    waits = _draw("choice", np.random.Generator.standard_exponential, n, "float64")
    return _on_host(weights, waits, _by_arrival, (count,))[:count].reshape(shape)


@functools.lru_cache(maxsize=4)
def _sobol_digits(n: int, d: int) -> tuple[Array, int]:
    """Return the first points of the sequence as integers, and how many bits those have."""
    # It is slow to import.
    from scipy.stats import qmc

    bits = max(n - 1, 0).bit_length()
    points = qmc.Sobol(d, scramble=False).random_base2(bits)[:n]
    return np.ldexp(points, bits).astype(np.uint32), bits


def _scrambled(generator: np.random.Generator, shape: Shape, dtype: Any) -> Array:
    """Multiply the digits by a random lower triangular matrix, and add a shift (Matoušek, 1998)."""
    (digits, bits), places = _sobol_digits(*shape[-2:]), np.finfo(dtype).nmant + 1
    each = (*shape[:-2], 1, shape[-1])
    points = np.broadcast_to(generator.integers(0, 2**53, each), shape).copy()
    for bit in range(bits):
        diagonal = 1 << (53 - bits + bit)
        points ^= (digits >> bit & 1) * generator.integers(diagonal, 2 * diagonal, each)
    # Rounding, unlike dropping digits, could give 1.
    result: Array = np.ldexp(points >> (53 - places), -places)
    return result


def sobol(n: int, d: int, dtype: Any = None) -> Tensor:
    """Return `n` rows of Sobol points in the unit cube of `d` dimensions, scrambled anew.

    They fill it more evenly than independent ones, most of all if `n` is a power of two.

    >>> sorted((4 * gd.random.sobol(4, 2)[:, 0]).astype("int64").tolist())
    [0, 1, 2, 3]
    """
    n, d = _count("sobol", "n", n), _count("sobol", "d", d)
    if not 0 < d <= _SOBOL_DIMENSIONS or n > 2**_SOBOL_BITS:
        raise ValueError(
            f"sobol: d must be from 1 to {_SOBOL_DIMENSIONS}, and n at most 2**{_SOBOL_BITS}. Got "
            f"n = {n} and d = {d}."
        )
    return _draw("sobol", _scrambled, (n, d), dtype)


def _method(function: Callable[P, R]) -> Callable[Concatenate["Generator", P], R]:
    @functools.wraps(function)
    def method(self: "Generator", /, *args: P.args, **kwargs: P.kwargs) -> R:
        if current := recorder.get():
            current.draws_from(self)
        return with_value(_stream, self._stream, lambda: function(*args, **kwargs))

    plain = inspect.signature(function)
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(method)["__signature__"] = plain.replace(parameters=[own, *plain.parameters.values()])
    return method


class Generator:
    """A stream of its own, with the functions of `gd.random` as its methods.

    It leaves the shared stream alone. Without a `seed`, it starts from the system's entropy.

    >>> first, second = gd.random.Generator(7), gd.random.Generator(7)
    >>> first.normal(0, 1, 3).tolist() == second.normal(0, 1, 3).tolist()
    True
    """

    def __init__(self, seed: int | None = None) -> None:
        self._stream = np.random.Generator(np.random.PCG64(seed))
        if recorder.get():
            # Each call of a compiled function would have made a new one.
            start = functools.partial(_restart, lambda: np.random.PCG64(seed).state)
            with_value(_stream, self._stream, start)

    choice = _method(choice)
    get_state = _method(get_state)
    normal = _method(normal)
    permutation = _method(permutation)
    randint = _method(randint)
    seed = _method(seed)
    set_state = _method(set_state)
    sobol = _method(sobol)
    uniform = _method(uniform)


if not TYPE_CHECKING:  # Type checkers would accept any name.
    __getattr__ = module_lacks(__name__, _REMEDIES)
