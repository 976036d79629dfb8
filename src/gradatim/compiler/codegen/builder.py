"""Write one kernel as LLVM text."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from gradatim.ir import DType

_FLOATS = {"float": 32, "double": 64}


def element_type(dtype: DType) -> str:
    """Return LLVM's name for a dtype, as it is in registers."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@dataclass(frozen=True)
class Value:
    """A scalar or a vector. Arithmetic on it emits instructions.

    A sum is fused with a product that is one of its terms, the left one if both are. That is the
    only liberty taken with IEEE arithmetic. LLVM is given none, since its choice would depend on
    the rest of the kernel, and two kernels could then disagree about one value.
    """

    builder: Builder = field(compare=False)
    name: str
    element: str
    lanes: int = 1
    #: Set if it is a product that a sum may be fused with.
    factors: tuple[Value, Value] | None = field(default=None, compare=False)

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def bits(self) -> int:
        return _FLOATS.get(self.element) or int(self.element[1:])

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Value | float) -> Value:
        """Return `other` as a value of this type."""
        if isinstance(other, Value):
            return other
        return self.builder.constant(other, self.element, self.lanes)

    def binary(self, instruction: str, other: Value | float) -> Value:
        return self.builder.pure(
            f"{instruction} {self}, {self.like(other).name}", self.element, self.lanes
        )

    def rounded(self) -> Value:
        """Return this value as a number, which no sum is fused with."""
        return Value(self.builder, self.name, self.element, self.lanes) if self.factors else self

    def __add__(self, other: Value | float) -> Value:
        other = self.like(other)
        product, term = (self, other) if self.factors else (other, self)
        if product.factors:
            return product.factors[0].intrinsic("fmuladd", product.factors[1], term)
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Value | float) -> Value:
        other = self.like(other)
        if self.factors:
            return self + -other
        if other.factors:
            return (-other.factors[0]).intrinsic("fmuladd", other.factors[1], self)
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Value | float) -> Value:
        if not self.is_float:
            return self.binary("mul", other)
        name = self.binary("fmul", other).name
        return Value(self.builder, name, self.element, self.lanes, (self, self.like(other)))

    def __truediv__(self, other: Value | float) -> Value:
        return self.binary("fdiv", other)

    def __and__(self, other: Value | int) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, bits: int) -> Value:
        return self.binary("shl", bits)

    def __rshift__(self, bits: int) -> Value:
        return self.binary("lshr", bits)

    def __neg__(self) -> Value:
        if self.is_float:
            return self.builder.pure(f"fneg {self}", self.element, self.lanes)
        return self.like(0) - self

    def compare(self, predicate: str, other: Value | float) -> Value:
        instruction = f"{'f' if self.is_float else 'i'}cmp {predicate}"
        return self.builder.pure(f"{instruction} {self}, {self.like(other).name}", "i1", self.lanes)

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __invert__(self) -> Value:
        return self ^ (1 if self.bits == 1 else -1)

    def _order(self, relation: str, other: Value | float) -> Value:
        """Compare as NumPy does: false for NaN, and with `False` below `True`."""
        return self.compare(("o" if self.is_float else "us"[self.bits > 1]) + relation, other)

    def __lt__(self, other: Value | float) -> Value:
        return self._order("lt", other)

    def __le__(self, other: Value | float) -> Value:
        return self._order("le", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._order("gt", other)

    def select(self, a: Value, b: Value | float) -> Value:
        """Return `a` where this condition holds, and `b` elsewhere."""
        return self.builder.pure(f"select {self}, {a}, {a.like(b)}", a.element, a.lanes)

    def cast(self, instruction: str, element: str) -> Value:
        target = vector_type(element, self.lanes)
        return self.builder.pure(f"{instruction} {self} to {target}", element, self.lanes)

    def as_integer(self) -> Value:
        return self.cast("bitcast", f"i{self.bits}")

    def as_float(self) -> Value:
        return self.cast("bitcast", "float" if self.bits == 32 else "double")

    def intrinsic(self, name: str, *others: Value) -> Value:
        """Call one of LLVM's functions whose arguments and result have this type."""
        suffix = f"v{self.lanes}" * (self.lanes > 1) + f"{'f' if self.is_float else 'i'}{self.bits}"
        function, args = f"{self.type} @llvm.{name}.{suffix}", (self, *others)
        self.builder.declarations.add(f"declare {function}({', '.join(a.type for a in args)})")
        return self.builder.pure(
            f"call {function}({', '.join(map(str, args))})", self.element, self.lanes
        )

    def library_call(self, name: str) -> Value:
        """Apply a function of the C library to each lane, in a helper that keeps callers short."""
        return self.builder.call_helper(f"each_{name}", lambda x: x.intrinsic(name), self)

    def splat(self, lanes: int) -> Value:
        """Repeat a scalar in every lane."""
        if lanes == 1:
            return self
        empty = f"{vector_type(self.element, lanes)} poison"
        first = self.builder.pure(f"insertelement {empty}, {self}, i32 0", self.element, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector, followed by `other`."""
        if len(order) == 1:
            return self.builder.pure(f"extractelement {self}, i32 {order[0]}", self.element)
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        second = other or f"{self.type} poison"
        return self.builder.pure(
            f"shufflevector {self}, {second}, {mask}", self.element, len(order)
        )

    def halves(self) -> tuple[Value, Value]:
        middle = self.lanes // 2
        return self.shuffle(range(middle)), self.shuffle(range(middle, self.lanes))

    def any(self) -> Value:
        """Return whether this condition holds in any lane."""
        if self.lanes == 1:
            return self
        return self.builder.pure(f"bitcast {self} to i{self.lanes}", f"i{self.lanes}").compare(
            "ne", 0
        )

    def at(self, offset: Value | int) -> Value:
        """Return this pointer, moved by a number of bytes."""
        if isinstance(offset, int) and offset == 0:
            return self
        name = offset.name if isinstance(offset, Value) else offset
        return self.builder.pure(f"getelementptr i8, {self}, i64 {name}", "ptr")


@dataclass
class LoopHeader:
    index: Value
    #: The carried values. The body replaces them, and they hold the last ones after the loop.
    values: list[Value]
    #: If the body sets it, the loop also ends once this is false.
    goes_on: Value | None = None


class Builder:
    """The body of `void kernel(args, arrays, scratch, first, count)`.

    `args` points to the call's 64-bit words, which `word` and `pointer` read in order. `first`
    and `count` give the rows of the tile.
    """

    def __init__(self, data_offset: int) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.args = Value(self, "%args", "ptr")
        self.arrays = Value(self, "%arrays", "ptr")
        self.scratch = Value(self, "%scratch", "ptr")
        self.first = Value(self, "%first", "i64")
        self.count = Value(self, "%count", "i64")
        self.data_offset = data_offset
        self._known: dict[str, Value] = {}
        self._names = 0
        self._words = 0
        self._block = "entry"

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def emit(self, instruction: str, element: str, lanes: int = 1) -> Value:
        value = Value(self, self._name("%v"), element, lanes)
        self.lines.append(f"{value.name} = {instruction}")
        return value

    def pure(self, instruction: str, element: str, lanes: int = 1) -> Value:
        """Emit an instruction, unless its result is at hand. So tanh and sech² share one exp."""
        if instruction not in self._known:
            self._known[instruction] = self.emit(instruction, element, lanes)
        return self._known[instruction]

    def call_helper(self, name: str, write: Callable[..., Value], *args: Value) -> Value:
        """Return `write(*args)`, from a function of its own. All the values have one type."""
        first, body = args[0], Builder(self.data_offset)
        inputs = [Value(body, f"%x{i}", first.element, first.lanes) for i in range(len(args))]
        result, helper = write(*inputs), f"{first.type} @{name}_{first.lanes}_{first.element}"
        header = f"define internal {helper}({', '.join(map(str, inputs))}) #0 {{"
        definition = "\n".join([header, *body.lines, f"ret {result}", "}"])
        self.declarations |= {definition, *body.declarations}
        return self.pure(f"call {helper}({', '.join(map(str, args))})", first.element, first.lanes)

    def constant(self, number: float, element: str = "i64", lanes: int = 1) -> Value:
        if element in _FLOATS:
            exact = float(np.float32(number)) if element == "float" else number
            text = f"0x{struct.pack('>d', exact).hex()}"
        else:
            text = str(int(number))
        name = text if lanes == 1 else f"<{', '.join([f'{element} {text}'] * lanes)}>"
        return Value(self, name, element, lanes)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>", "i64", lanes)

    def load(self, pointer: Value, element: str = "i64", lanes: int = 1) -> Value:
        if element == "i1":
            return self.load(pointer, "i8", lanes).compare("ne", 0)
        # The user's arrays may have any alignment.
        return self.emit(f"load {vector_type(element, lanes)}, {pointer}, align 1", element, lanes)

    def store(self, value: Value, pointer: Value) -> None:
        stored = value.cast("zext", "i8") if value.element == "i1" else value
        self.lines.append(f"store {stored}, {pointer}, align 1")

    def prefetch(self, pointer: Value) -> None:
        """Start reading a line into the cache. The address need not be valid."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0({pointer}, i32 0, i32 3, i32 1)")

    def move(self, source: Value, target: Value, size: Value) -> None:
        """Copy bytes, to a place that may overlap them."""
        self.declarations.add("declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)")
        self.lines.append(f"call void @llvm.memmove.p0.p0.i64({target}, {source}, {size}, i1 0)")

    def call(self, function: Value, result: str, *args: Value) -> Value:
        """Call a function by its address. If `result` is void, so is the value."""
        instruction = f"call {result} {function.name}({', '.join(map(str, args))})"
        if result != "void":
            return self.emit(instruction, result)
        self.lines.append(instruction)
        return Value(self, "", result)

    def control(self) -> Value:
        """Return the address of the call's control block, which comes just before its arrays."""
        return self.load(self.load(self.arrays.at(-8), "ptr").at(self.data_offset), "ptr")

    def remaining_words(self) -> Value:
        """Return a pointer to the words that haven't been read."""
        return self.args.at(8 * self._words)

    def word(self, element: str = "i64") -> Value:
        value = self.load(self.remaining_words(), element)
        self._words += 1
        return value

    def pointer(self, in_scratch: bool) -> Value:
        """Read an address: an offset in the scratch, or an array's position and an offset in it."""
        if in_scratch:
            return self.scratch.at(self.word())
        array = self.load(self.arrays.at(self.word() * 8), "ptr")
        return self.load(array.at(self.data_offset), "ptr").at(self.word())

    def _enter(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def loop(
        self, stop: Value | int, step: int = 1, carried: Sequence[Value] = ()
    ) -> Iterator[LoopHeader]:
        """Emit `for index in range(0, stop, step)`, which must run at least once."""
        if isinstance(stop, int) and stop <= step:
            yield LoopHeader(self.constant(0), list(carried))
            return
        before, body, after = self._block, self._name("loop"), self._name("after")
        known = dict(self._known)
        self.lines.append(f"br label %{body}")
        self._enter(body)
        starts, top = [self.constant(0), *carried], len(self.lines)
        phis = [self.emit("phi", start.element, start.lanes) for start in starts]
        loop = LoopHeader(phis[0], phis[1:])
        yield loop
        following = loop.index + step
        for line, (start, end) in enumerate(
            zip(starts, [following, *loop.values], strict=True), top
        ):
            self.lines[line] += (
                f" {start.type} [{start.name}, %{before}], [{end.name}, %{self._block}]"
            )
        more = following.compare("slt", stop)
        self.lines.append(
            f"br {more & loop.goes_on if loop.goes_on else more}, label %{body}, label %{after}"
        )
        self._enter(after)
        self._known = known

    @contextmanager
    def when(self, condition: Value, carried: Sequence[Value] = ()) -> Iterator[list[Value]]:
        """Emit `if condition`. The body may replace the carried values in the list it is given."""
        before, body, after = self._block, self._name("then"), self._name("after")
        known = dict(self._known)
        self.lines.append(f"br {condition}, label %{body}, label %{after}")
        self._enter(body)
        values = list(carried)
        yield values
        last = self._block
        self.lines.append(f"br label %{after}")
        self._enter(after)
        self._known = known
        for index, (old, new) in enumerate(zip(carried, values, strict=True)):
            phi = f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{last}]"
            values[index] = self.emit(phi, old.element, old.lanes)

    def definition(self, name: str) -> str:
        parameters = "ptr %args, ptr %arrays, ptr %scratch, i64 %first, i64 %count"
        body = "\n".join(self.lines)
        return f"define void @{name}({parameters}) #0 {{\nentry:\n{body}\nret void\n}}"
