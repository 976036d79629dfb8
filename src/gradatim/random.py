"""Random tensors. A compiled function draws anew on each call."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradatim.core import dtypes
from gradatim.core.context import recorder
from gradatim.core.conversion import from_array
from gradatim.core.foreign import module_lacks
from gradatim.core.tensor import Tensor
from gradatim.ir import Shape, array_type
from gradatim.ops.axes import has_negative, normal_shape
from gradatim.ops.operands import Operand

__all__ = ["get_state", "normal", "set_state", "uniform"]

_REMEDIES = {
    "choice permutation shuffle": "Index with gd.argsort(gd.random.uniform(0, 1, n)).",
    "integers randint": "Use gd.floor(gd.random.uniform(low, high, shape)).astype('int64').",
    "rand random": "Use gd.random.uniform(0, 1, shape).",
    "randn standard_normal": "Use gd.random.normal(0, 1, shape).",
}
_VERSION = 1

_generator = np.random.default_rng()


def seed(n: int) -> None:
    """Restart the stream of random numbers, which layers' initial weights come from too."""
    global _generator
    _generator = np.random.default_rng(n)


def get_state() -> dict[str, Any]:
    """Return where the stream of random numbers has got to, in values that `gd.save` takes."""
    return {"version": _VERSION, **_generator.bit_generator.state}


def set_state(state: dict[str, Any]) -> None:
    """Go on from where the stream was when `get_state` returned `state`."""
    global _generator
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
    _generator = np.random.Generator(bits)


def _draw(name: str, method: Callable[..., Any], shape: int | Sequence[int], dtype: Any) -> Tensor:
    type = array_type(normal_shape(name, shape), dtypes.float_or_default(dtype))
    if type.dtype.kind != "f" or has_negative(type.shape):
        raise ValueError(
            f"{name}: expected a real floating-point dtype and no negative size, got {type}."
        )

    def supply(shape: Shape = type.shape) -> Any:
        """Draw. A static program passes the shape, once its feeds have settled the sizes."""
        return np.asarray(method(_generator, shape, type.dtype))

    current = recorder.get()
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
    low, high = (np.asarray(x) if isinstance(x, list | tuple) else x for x in (low, high))
    return _spread(unit, low, high - low)


def normal(mean: Operand, std: Operand, shape: int | Sequence[int], dtype: Any = None) -> Tensor:
    """Return numbers drawn from a normal distribution."""
    if not isinstance(std, Tensor) and np.any(np.less(std, 0)):
        raise ValueError(f"normal: std must not be negative, got {std}.")
    return _spread(_draw("normal", np.random.Generator.standard_normal, shape, dtype), mean, std)


if not TYPE_CHECKING:  # Type checkers would accept any name.
    __getattr__ = module_lacks(__name__, _REMEDIES)
