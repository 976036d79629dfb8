"""Let a function compute with symbolic sizes, and never notice that they aren't ints.

A symbol moves freely through the code that the watcher follows. Before an instruction gives one to
other code, its operands are replaced: by numbers, which pins the size, unless that code is known to
treat a symbol as it would the number. Where neither can be done, the attempt fails, and the
function is traced with numbers.
"""

from __future__ import annotations

import dis
import functools
import math
import operator
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.core.floats import TracedNumber
from gradatim.core.tensor import Tensor
from gradatim.guards import callees, kinds, stack
from gradatim.guards.callees import among
from gradatim.guards.entry import enter
from gradatim.guards.formulas import NUMBERS, SYMBOLS, Formula, applied, example_of
from gradatim.guards.kinds import LIBRARY, USER, name_of, role_of
from gradatim.guards.sized_reads import Integer, SizedReads
from gradatim.guards.symbols import Symbols, is_disguised
from gradatim.guards.watcher import Watcher
from gradatim.ir.size_guards import NeedsNumbers
from gradatim.ir.sizes import Size, symbolic

_OPERATORS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"},
    **{"**": "pow", "<<": "lshift", ">>": "rshift", "&": "and_", "UNARY_NEGATIVE": "neg"},
}
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
#: What `Size` does itself, and what a tensor does alike with a size and with a number.
_ON_SIZES = ("add", "sub", "mul", "floordiv", "mod", "neg", *_COMPARISONS)
_ON_TENSORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", *_COMPARISONS)

#: The actions in which an int from outside may become a symbol, and their usual instructions.
_DIRECT = frozenset(
    f"{verb}_{place}"
    for verb in ("load", "store")
    for place in ("attribute", "cell", "global", "item")
)
_PLAIN_ACCESSES = {"BINARY_OP", "BINARY_SUBSCR", "STORE_SUBSCR"} | {
    f"{verb}_{place}" for verb in ("LOAD", "STORE") for place in ("ATTR", "DEREF", "GLOBAL")
}
_STOPPABLE = (
    *("CALL", "CALL_KW", "CALL_FUNCTION_EX", "LOAD_ATTR", "LOAD_METHOD"),
    *("GET_ITER", "UNPACK_SEQUENCE", "BEFORE_WITH"),
)
_SIZE_ATTRIBUTES = ("shape", "size", "nbytes")


class _Answer:
    """Takes the place of a callee or of a first operand, and gives a result that is known."""

    def __init__(self, result: Any) -> None:
        self._result = result

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._result


for _name in _OPERATORS.values():
    setattr(_Answer, f"__{_name.rstrip('_')}__", _Answer.__call__)


class _Stop:
    """Takes the place of the first operand of one of the `_STOPPABLE`, and ends the attempt."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NeedsNumbers

    __getattribute__ = __iter__ = __enter__ = __exit__ = __call__


def _has_symbolic_shape(value: Any) -> bool:
    return issubclass(type(value), Tensor) and symbolic(value._type.shape)


class SizeWatcher(Watcher):
    """Each method `_before_…` comes ahead of the action of that name."""

    reads: SizedReads

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self.symbols, self.reads = symbols, SizedReads(symbols)
        #: Whether the symbols that this instruction gives away may stay as they are.
        self._keeps = False
        #: The frames whose instruction takes sizes from a generator.
        self._collecting: set[int] = set()
        self._outputs, self._answered = 0, False

    def _act(self, action: str, operands: list[Any]) -> None:
        try:
            self._prepare_and_act(action, operands)
        except NeedsNumbers:
            # If its trace function raises, Python 3.11 runs the `finally` blocks unwatched.
            if self._look.instruction.opname not in _STOPPABLE:
                raise
            self._replace(stack.operands(self._frame, self._look.places)[0], _Stop())

    def _prepare_and_act(self, action: str, operands: list[Any]) -> None:
        self._answered = False
        if self.symbols.in_use:
            self._keeps = True
            self._collecting.discard(id(self._frame))
            if before := getattr(self, f"_before_{action}", None):
                before(*operands)
                operands = stack.operands(self._frame, self._look.places)
        if self._answered:
            return
        if action not in _DIRECT or self._state.role is not USER:
            return super()._act(action, operands)
        integers: list[Integer] = []
        self.reads.direct = integers
        try:
            super()._act(action, operands)
        finally:
            self.reads.direct = None
        if not any(symbolic(integer.size) for integer in integers):
            return
        if len(integers) > 1 or not self._is_plain_access(action, operands):
            for integer in integers:
                self.symbols.pin(integer.size)
        elif action.startswith("load"):
            instruction = self._look.instruction
            top = self._look.top + dis.stack_effect(instruction.opcode, instruction.arg)
            result = range(top - 1, top)
            self._state.afterwards = functools.partial(
                stack.replace, self._frame, result, *integers[0]
            )

    def _is_plain_access(self, action: str, operands: Sequence[Any]) -> bool:
        """Whether the instruction can't fail, and does nothing but move one value."""
        instruction = self._look.instruction
        if instruction.opname not in _PLAIN_ACCESSES:
            return False
        if action.endswith("item"):
            return type(operands[-2]) in (dict, list)
        if not action.endswith("attribute"):
            return True
        kind = type(operands[0])
        member = kinds.lookup(kind, instruction.argval)
        hook = kinds.lookup(kind, "__getattribute__")
        is_stored = member is None or type(member) in (int, types.MemberDescriptorType)
        return (
            is_stored and type(hook) is types.WrapperDescriptorType and not issubclass(kind, type)
        )

    def give_up(self, reason: str, module: str = "") -> None:
        # An effect that no guard can check can't be undone, so no further attempt may follow it.
        if self.symbols.in_use:
            raise self.symbols.fail()
        self.symbols.enabled = False
        super().give_up(reason, module)

    def _inside(self, value: Any, reflects: bool) -> list[Any]:
        if type(value) in SYMBOLS and not self._keeps:
            self.symbols.fail()
        return super()._inside(value, reflects)

    def _attribute(self, holder: Any, name: str, store: bool = False) -> None:
        if type(holder) is np.ndarray and name in _SIZE_ATTRIBUTES:
            self.reads.pin_shape(holder)
        super()._attribute(holder, name, store)

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        if callees.writes_text(callee):
            # An earlier attempt has written this already, or the next one will.
            if self._outputs < self.symbols.outputs or self.symbols.failure:
                self._answer(None)
            else:
                self.symbols.outputs += 1
            self._outputs += 1
        super()._call(callee, args, kwargs)

    def _replace(self, old: Any, new: Any) -> None:
        if new is not old:
            stack.replace(self._frame, self._look.places, old, new)

    def _answer(self, result: Any) -> None:
        self._replace(stack.operands(self._frame, self._look.places)[0], _Answer(result))
        self._answered = True

    def _mapped(self, value: Any, number: Callable[[Any], Any], in_place: bool) -> Any:
        """Return `value` with `number(x)` for each symbol x in it."""
        kind = type(value)
        if kind in SYMBOLS:
            return number(value)
        is_tuple = kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))
        if not (is_tuple or kind in (list, dict, slice)) or self.reads.slot_of(value) is not None:
            return value
        old: Any = (value.start, value.stop, value.step) if kind is slice else value
        old = list(old.values() if kind is dict else old)
        new = [self._mapped(entry, number, in_place) for entry in old]
        if all(map(operator.is_, old, new)):
            return value
        if is_tuple or kind is slice:
            return tuple.__new__(kind, new) if is_tuple else slice(*new)
        value = value if in_place else value.copy()
        for key, entry in zip(value if kind is dict else range(len(new)), new, strict=True):
            value[key] = entry
        return value

    def _number(self, symbol: Any) -> Any:
        return self.symbols.pin(symbol) if type(symbol) is Size else symbol.pinned()

    def _pin(self, *operands: Any, number: Callable[[Any], Any] | None = None) -> None:
        self._keeps = number is not None
        for operand in operands:
            self._replace(operand, self._mapped(operand, number or self._number, in_place=True))

    def _pin_floats(self, symbol: Any) -> Any:
        return symbol if type(symbol) is Size else symbol.pinned()

    def _trace_floats(self, *operands: Any) -> None:
        for operand in operands:
            if type(operand) is Formula:
                self._replace(operand, operand.as_tensor())
            elif type(operand) is not Size:
                self._pin(operand, number=self._number)

    def _compute(self, function: Callable[..., Any], numbers: Sequence[Any]) -> None:
        result = applied(self.symbols, function, numbers)
        self._pin(*numbers) if result is None else self._answer(result)

    def _before_load_attribute(self, holder: Any) -> None:
        if type(holder) in SYMBOLS:
            self._pin(holder)
        elif type(holder) is np.ndarray and self._look.instruction.argval in _SIZE_ATTRIBUTES:
            size = math.prod(shape := self.reads.shape_of(holder))
            sizes = types.SimpleNamespace(shape=shape, size=size, nbytes=size * holder.itemsize)
            self._replace(holder, sizes)

    def _before_match_class(self, subject: Any, kind: Any, names: Any) -> None:
        self._pin(subject)

    def _before_load_item(self, holder: Any, *keys: Any) -> None:
        if issubclass(type(holder), Tensor):
            self._pin(*keys, number=self._pin_floats)
        elif not kinds.is_followed(kinds.lookup(type(holder), "__getitem__")):
            self._pin(*keys)

    def _before_store_item(self, *operands: Any) -> None:
        value, holder, keys = self._store_operands(operands)
        if not issubclass(type(holder), kinds.CONTAINERS):
            self._pin(*value)
        if issubclass(type(holder), Tensor):
            self._pin(*keys, number=self._pin_floats)
        else:
            self._pin(*keys)

    def _before_contains(self, key: Any, container: Any) -> None:
        if type(container) not in (list, tuple):
            self._pin(key)

    def _before_build_keys(self, *operands: Any) -> None:
        keys = operands[::2] if "MAP" in self._look.instruction.opname else operands
        self._pin(*keys)

    def _before_unpack(self, *values: Any) -> None:
        if self._look.instruction.opname == "SET_UPDATE":
            self._pin(*values)
            self.escape(stack.operands(self._frame, self._look.places))

    def _before_handle(self, error: BaseException) -> None:
        """End the attempt if the function catches an error that a symbol may have caused."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        roles = [role_of(frame.f_globals.get("__name__")) for frame in frames]
        if LIBRARY in roles or isinstance(error, TypeError):
            self.symbols.fail()

    def _before_leave(self, *result: Any) -> None:
        frame = self._frame
        caller = self._frames.get(frame.f_back)  # type: ignore[arg-type]
        if id(frame.f_back) in self._collecting:
            self._pin(*result, number=self._pin_floats)
        elif not (frame.f_code is enter.__code__ or (caller and caller.to_python)):
            self._pin(*result)

    def _before_operate(self, *operands: Any) -> None:
        instruction, kinds_ = self._look.instruction, set(map(type, operands))
        sign = {
            "BINARY_OP": instruction.argrepr.removesuffix("="),
            "COMPARE_OP": instruction.argval,
        }
        name = _OPERATORS.get(sign.get(instruction.opname, instruction.opname), "")
        tensors = [kind for kind in kinds_ if issubclass(kind, Tensor)]
        if name and kinds_ <= NUMBERS and not kinds_.isdisjoint(SYMBOLS):
            if (
                name == "pow"
                and Size in kinds_
                and type(operands[1]) is int
                and 2 <= operands[1] <= 4
            ):
                self._answer(math.prod([operands[0]] * operands[1]))
            elif not (name in _ON_SIZES and kinds_ <= {Size, int}):
                self._compute(getattr(operator, name), operands)
        elif tensors and name in _ON_TENSORS:
            looks = name in _COMPARISONS and issubclass(tensors[0], TracedNumber)
            self._pin(*operands) if looks else self._trace_floats(*operands)
        elif not (name in ("add", "eq", "ne") and kinds_ <= {list, tuple}):
            self._pin(*operands)

    def _before_call(self, callee: Any, *args: Any) -> None:
        named = bool(self._look.keywords) or self._look.instruction.opname == "CALL_KW"
        self._prepare_call(callee, args, plain=not named)

    def _before_call_unpacked(self, callee: Any, *packed: Any) -> None:
        if type(packed[0]) in (list, tuple) and callee is len and len(packed[0]) == 1:
            self._prepare_call(callee, tuple(packed[0]), plain=True)
        else:
            self._prepare_call(callee, packed, plain=False)

    def _prepare_call(self, callee: Any, args: Sequence[Any], plain: bool) -> None:
        """`args` are the operands. If the call is `plain`, they are its positional arguments."""
        if (inner := callees.unwrapped(callee)) is not callee:
            callee, plain = inner, False
        if callees.writes_text(callee):
            for arg in args:
                self._replace(arg, self._mapped(arg, example_of, in_place=False))
        elif not (
            callees.runs_python(callee) or (plain and args and self._call_natively(callee, args))
        ):
            module, name, _ = name_of(callee)
            is_ours = role_of(module) is LIBRARY and callees.is_built_in(callee)
            if is_ours and name in callees.TAKE_FLOATS:
                self._trace_floats(*args)
            elif is_ours and name in callees.TAKE_SIZES:
                self._pin(*args, number=self._pin_floats)
            elif among(callee, callees.MOVE):
                self._collecting.add(id(self._frame))
            else:
                self._pin(*args)
                if _reads_shapes_unseen(callee, module, args):
                    self.symbols.fail()

    def _call_natively(self, callee: Any, args: Sequence[Any]) -> bool:
        """Prepare a native function that pins no size, and return whether it is one."""
        first, kinds_ = args[0], set(map(type, args))
        on_numbers = kinds_ <= NUMBERS and not kinds_.isdisjoint(SYMBOLS)
        if callee is len and (type(first) is np.ndarray or _has_symbolic_shape(first)):
            shape = self.reads.shape_of(first) if type(first) is np.ndarray else first.shape
            if shape:
                self._answer(shape[0])
        elif callee is type and len(args) == 1 and is_disguised(first):
            self._answer(type(first).__bases__[0])
        elif among(callee, callees.TYPE_QUESTIONS):
            self._replace(first, example_of(first) if type(first) in SYMBOLS else first)
        elif among(callee, callees.CONVERT) and len(args) == 1 and type(first) is Size:
            self._answer(first)
        elif among(callee, callees.COMBINE) and _holds_only_integers(args):
            self._collecting.add(id(self._frame))
        elif on_numbers and (among(callee, callees.COMPUTE) or name_of(callee)[0] == "math"):
            self._compute(callee, args)
        else:
            return False
        return True


def _holds_only_integers(values: Sequence[Any]) -> bool:
    return all(
        _holds_only_integers(x)
        if type(x) in (list, tuple)
        else type(x) in (Size, int, types.GeneratorType)
        for x in values
    )


def _reads_shapes_unseen(callee: Any, module: str, args: Sequence[Any]) -> bool:
    if callee is operator.attrgetter:
        return any(type(x) is str and x.endswith(_SIZE_ATTRIBUTES) for x in args)
    entries = [x for arg in args for x in (arg if type(arg) in (list, tuple) else [arg])]
    is_python = module.startswith("scipy") and type(callee) is not np.ufunc
    return is_python and any(map(_has_symbolic_shape, entries))
