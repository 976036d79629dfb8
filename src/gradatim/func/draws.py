"""Random numbers inside a loop: functions of a key, which each step advances.

So a step that is computed again, for a derivative, gets the draws that it had the first time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim import random
from gradatim.control import callbacks
from gradatim.core.context import in_vmap, with_value
from gradatim.core.tensor import Tensor
from gradatim.func.bodies import run
from gradatim.ir import Array, Shape, Type, placeholder
from gradatim.ir.sizes import guards_in_force
from gradatim.ops.creation import arange, zeros
from gradatim.ops.elementary import log, sqrt
from gradatim.ops.trigonometry import cos

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def new_key() -> Tensor:
    """Draw a key, in whatever way the surroundings draw."""
    # A `vmap` inside the loop draws all its examples from the one key.
    return with_value(in_vmap, False, random._integers, "key", _any_integers, ())


def _any_integers(generator: np.random.Generator, shape: Shape) -> Array:
    return generator.integers(-(2**63), 2**63, shape)


def drawn(key: Tensor, supply: Callable[..., Array], type: Type) -> Tensor:
    """Return what `supply` stands for. The common kinds are arithmetic, which compiles."""
    method = getattr(supply, "method", None)
    if method is _any_integers:
        return _bits(key, type.shape)
    if method is np.random.Generator.random:
        return _unit(_bits(key, type.shape), type)
    if method is np.random.Generator.standard_normal:
        # Box and Muller's transform.
        radius, turn = (_unit(_bits(key ^ number, type.shape), type) for number in (0, -1))
        return sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * turn)
    if (guards := guards_in_force.get()) and guards.in_use:
        # The method may close over a size, which it couldn't read when the loop runs.
        raise guards.fail()

    def on_host(types: Sequence[Type], key: Array, _: Array) -> list[Array]:
        return [supply(types[0].shape, np.random.default_rng(int(key) % 2**64))]

    operands = {placeholder(x._type): x for x in (key, zeros(type.shape, "bool"))}
    return run("random", operands, callbacks.call(on_host, list(operands), [type]))[0]


def _shifted(x: Tensor, count: int) -> Tensor:
    result: Tensor = (x >> count) & (2 ** (64 - count) - 1)
    return result


def _mixed(x: Any) -> Tensor:
    for count, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        x = (x ^ _shifted(x, count)) * multiplier
    result: Tensor = x ^ _shifted(x, 31)
    return result


def _bits(key: Tensor, shape: Shape) -> Tensor:
    return _mixed(_mixed(key) + (arange(math.prod(shape)).reshape(shape) + 1) * GOLDEN)


def _unit(bits: Tensor, type: Type) -> Tensor:
    """Return numbers from zero up to but not including one."""
    places = np.finfo(type.dtype).nmant + 1
    result: Tensor = _shifted(bits, 64 - places).astype(type.dtype) * 2.0**-places
    return result
