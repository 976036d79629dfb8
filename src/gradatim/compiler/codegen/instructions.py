"""The vector code of each elementwise primitive that has some."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.builder import Value, element_type
from gradatim.compiler.codegen.maths import angles, exponentials, powers, steps, vector_math
from gradatim.compiler.codegen.maths.special import SPECIAL_FUNCTIONS
from gradatim.ir import Array, DType, Node, Op, Type


class _Kept(p.Elementwise):
    def simplify(self, type: Type, *args: Node) -> Node | None:
        return None


#: Lays its argument out anew.
COPY = _Kept("copy", np.array, kinds="bif")
#: Adds up sums over the same rows, which then share one accumulator.
JOINT_SUM = _Kept("joint_sum", lambda *terms: sum(terms))
#: Each is rounded once, where the processor has an instruction for it.
PRODUCT_PLUS = _Kept("product_plus", lambda a, b, c: a * b + c)
PRODUCT_MINUS = _Kept("product_minus", lambda a, b, c: a * b - c)
MINUS_PRODUCT = _Kept("minus_product", lambda a, b, c: c - a * b)


class Instruction(NamedTuple):
    emit: Callable[..., Value]
    #: Whether it takes a division, or a dozen instructions or more.
    costly: bool = False
    kinds: str = "bif"


def _equality(floats: str, others: str) -> Instruction:
    return Instruction(lambda a, b: a.compare(floats if a.is_float else others, b))


def _intrinsic(name: str) -> Instruction:
    return Instruction(lambda x: x.intrinsic(name))


class _Vectors:
    """Enough of the Array API, on vectors of real floats, to follow a primitive's formula."""

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return INSTRUCTIONS[p.BY_NAME[f"{name}_p"]].emit

    def real(self, x: Value) -> Value:
        return x

    def zeros_like(self, x: Value) -> Value:
        return x.like(0)

    def ones_like(self, x: Value) -> Value:
        return x.like(1)


def as_spelled(primitive: p.Primitive, costly: bool = True) -> Instruction:
    """Return the instruction that follows the spelling of `primitive`."""
    return Instruction(functools.partial(primitive.spelled, _Vectors()), costly, "f")


def _convert(x: Value, dtype: DType) -> Value:
    target = element_type(dtype)
    if dtype.kind == "b":
        return x.compare("une" if x.is_float else "ne", 0)
    wider = 8 * dtype.itemsize > x.bits
    if dtype.kind == "f":
        widen = "fpext" if wider else "fptrunc"
        return x.cast(widen if x.is_float else "uitofp" if x.bits == 1 else "sitofp", target)
    if x.is_float:
        # NumPy leaves a float that no integer holds undefined. This gives what it does on x86.
        end = 2.0 ** (8 * dtype.itemsize - 1)
        return (abs(x) < end).select(x, -end).cast("fptosi", target)
    return x.cast("zext" if x.bits == 1 else "sext" if wider else "trunc", target)


INSTRUCTIONS: dict[Op, Instruction] = {
    COPY: Instruction(lambda x: x),
    JOINT_SUM: Instruction(lambda first, *rest: sum(rest, first)),
    **{op: Instruction(op.function) for op in (PRODUCT_PLUS, PRODUCT_MINUS, MINUS_PRODUCT)},
    p.add: Instruction(lambda a, b: a | b if a.bits == 1 else a + b),
    p.sub: Instruction(operator.sub),
    p.mul: Instruction(operator.mul),
    p.neg: Instruction(operator.neg),
    p.abs_: Instruction(abs),
    p.sign: Instruction(steps.sign),
    p.div: Instruction(operator.truediv, costly=True),
    p.where: Instruction(Value.select),
    p.convert: Instruction(_convert),
    p.equal: _equality("oeq", "eq"),
    p.not_equal: _equality("une", "ne"),
    p.less: Instruction(operator.lt),
    p.less_equal: Instruction(operator.le),
    p.logical_and: Instruction(operator.and_),
    p.logical_or: Instruction(operator.or_),
    p.logical_not: Instruction(operator.invert),
    p.bitwise_and: Instruction(operator.and_),
    p.bitwise_or: Instruction(operator.or_),
    p.bitwise_xor: Instruction(operator.xor),
    p.bitwise_invert: Instruction(operator.invert),
    p.bitwise_left_shift: Instruction(steps.left_shift),
    p.bitwise_right_shift: Instruction(steps.right_shift),
    p.isnan: Instruction(lambda x: x.compare("uno", x)),
    p.isinf: Instruction(lambda x: abs(x).compare("oeq", math.inf)),
    p.isfinite: Instruction(lambda x: abs(x) < math.inf),
    p.signbit: Instruction(lambda x: x.as_integer() < 0),
    p.floor: _intrinsic("floor"),
    p.ceil: _intrinsic("ceil"),
    p.trunc: _intrinsic("trunc"),
    p.round_: _intrinsic("rint"),
    p.at_least: Instruction(steps.maximum),
    p.at_most: Instruction(steps.minimum),
    p.maximum: Instruction(steps.maximum),
    p.minimum: Instruction(steps.minimum),
    p.nextafter: Instruction(steps.nextafter),
    p.fmod: Instruction(steps.fmod, costly=True),
    p.remainder: Instruction(steps.remainder, costly=True),
    p.floor_divide: Instruction(steps.floor_divide, costly=True),
    p.root: Instruction(lambda x: x.intrinsic("sqrt"), costly=True),
    p.sqrt: Instruction(lambda x: x.intrinsic("sqrt"), costly=True),
    p.pow_: Instruction(powers.power, costly=True, kinds="f"),
    p.exp: Instruction(vector_math.exp, costly=True),
    p.log: Instruction(vector_math.log, costly=True),
    p.sin: Instruction(vector_math.sin, costly=True),
    p.cos: Instruction(vector_math.cos, costly=True),
    p.tanh: Instruction(vector_math.tanh, costly=True),
    p.sech2: Instruction(vector_math.sech2, costly=True),
    p.power_of_two: Instruction(exponentials.exp2, costly=True),
    p.exp2: Instruction(exponentials.exp2, costly=True),
    p.expm1: Instruction(exponentials.expm1, costly=True),
    p.log1p: Instruction(exponentials.log1p, costly=True),
    p.sinh: Instruction(exponentials.sinh, costly=True),
    p.cosh: Instruction(exponentials.cosh, costly=True),
    p.asinh: Instruction(exponentials.asinh, costly=True),
    p.acosh: Instruction(exponentials.acosh, costly=True),
    p.atanh: Instruction(exponentials.atanh, costly=True),
    p.cbrt: Instruction(exponentials.cbrt, costly=True),
    p.logistic: Instruction(exponentials.logistic, costly=True),
    p.logistic_slope: Instruction(exponentials.logistic_slope, costly=True),
    p.tanh_half: Instruction(exponentials.tanh_half, costly=True),
    p.softplus: Instruction(exponentials.softplus, costly=True),
    p.logaddexp: Instruction(exponentials.logaddexp, costly=True),
    p.log2: Instruction(powers.log2, costly=True),
    p.log10: Instruction(powers.log10, costly=True),
    p.tan: Instruction(angles.tan, costly=True),
    p.asin: Instruction(angles.asin, costly=True),
    p.acos: Instruction(angles.acos, costly=True),
    p.atan: Instruction(angles.atan, costly=True),
    p.atan2: Instruction(angles.atan2, costly=True),
    p.hypot: Instruction(angles.hypot, costly=True),
    p.one_minus_square: as_spelled(p.one_minus_square, costly=False),
    p.over_hypot: as_spelled(p.over_hypot),
    p.over_squares: as_spelled(p.over_squares),
    p.sinc: as_spelled(p.sinc),
    p.power_term: as_spelled(p.power_term),
    **{op: Instruction(emit, costly=True) for op, emit in SPECIAL_FUNCTIONS.items()},
}


def is_costly(node: Node) -> bool:
    return node.op in INSTRUCTIONS and INSTRUCTIONS[node.op].costly


_NEUTRAL: dict[Op, float] = {p.add: 0, p.maximum: -math.inf, p.minimum: math.inf}


def neutral(combine: Op, dtype: DType) -> Array:
    """Return the value that `combine` leaves others alone with, or the nearest that `dtype` has."""
    if dtype.kind == "f":
        return np.array(_NEUTRAL[combine], dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(min(max(_NEUTRAL[combine], low), high), dtype)
