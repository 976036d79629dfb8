"""The operands of the instruction that a frame is about to run.

Python has no public way to them, so they are read from CPython's frame. Guessing them from names
would miss reads, or guard far too much.
"""

import ctypes
import dis
import functools
import sys
import sysconfig
from collections.abc import Callable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

_MINOR = sys.version_info.minor
_WORD = 8
#: Whether this is an interpreter whose frames have the layout below.
READABLE = (
    sys.implementation.name == "cpython"
    and _MINOR <= 15
    and ctypes.sizeof(ctypes.c_void_p) == _WORD
    and not hasattr(sys, "gettotalrefcount")
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
# Positions in words: `PyFrameObject.f_frame`, and two fields of `_PyInterpreterFrame`.
_FRAME, _FUNCTION, _LOCALS = 3, 0 if _MINOR == 11 else 2, 9 if _MINOR < 14 else 10
# From 3.14, the low bits of an entry mark a borrowed reference, or a number that is no object.
_BORROWED, _NO_OBJECT = 1, 2

# For each action of the watcher, its instructions and how many operands they take. Any other
# instruction only moves references about.
_ACTIONS: dict[str, dict[str, int | Callable[[int], int]]] = {
    "load_global": {"LOAD_GLOBAL LOAD_FROM_DICT_OR_GLOBALS": 0},
    "load_name": {"LOAD_NAME": 0},
    "store_name": {"STORE_NAME DELETE_NAME": 0},
    "store_global": {"STORE_GLOBAL DELETE_GLOBAL": 0},
    "load_cell": {"LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF": 1},
    "store_cell": {"STORE_DEREF DELETE_DEREF": 1},
    "load_attribute": {"LOAD_ATTR LOAD_METHOD IMPORT_FROM LOAD_SUPER_ATTR": 1},
    "store_attribute": {"STORE_ATTR DELETE_ATTR": 1},
    "load_item": {"BINARY_SUBSCR": 2, "BINARY_SLICE": 3},
    "store_item": {"STORE_SUBSCR": 3, "DELETE_SUBSCR": 2, "STORE_SLICE": 4},
    "contains": {"CONTAINS_OP": 2},
    "compare_identity": {"IS_OP": 2},
    "operate": {
        "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT FORMAT_SIMPLE CONVERT_VALUE": 1,
        "BINARY_OP COMPARE_OP FORMAT_WITH_SPEC MATCH_KEYS": 2,
        "FORMAT_VALUE": lambda flags: 1 + bool(flags & 4),
    },
    "measure": {
        "TO_BOOL UNARY_NOT GET_LEN JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP": 1,
        "POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE": 1,
        "POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE": 1,
    },
    "unpack": {
        "GET_ITER GET_YIELD_FROM_ITER GET_AITER GET_AWAITABLE UNPACK_SEQUENCE UNPACK_EX": 1,
        "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE": 1,
        "BEFORE_WITH BEFORE_ASYNC_WITH LOAD_SPECIAL": 1,
    },
    "build_keys": {
        "BUILD_SET": lambda n: n,
        "BUILD_MAP": lambda n: 2 * n,
        "SET_ADD": 1,
        "MAP_ADD": 2,
    },
    "handle": {"PUSH_EXC_INFO": 1},
    "advance": {"FOR_ITER": 1 if _MINOR < 15 else 2},
    "match_class": {"MATCH_CLASS": 3},
    "call": {"CALL": lambda n: n + 2, "CALL_KW": lambda n: n + 3},
    "call_unpacked": {"CALL_FUNCTION_EX": lambda flags: 3 + (flags & 1) if _MINOR < 14 else 4},
    "leave": {"RETURN_VALUE YIELD_VALUE": 1, "RETURN_CONST": 0},
}
LOOKS = {
    name: (action, count)
    for action, groups in _ACTIONS.items()
    for names, count in groups.items()
    for name in names.split()
}
_JUMPS = frozenset(dis.hasjrel)
_ENDS = (
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
)


class Look(NamedTuple):
    """An instruction that looks at its operands, which lie at these `places` of its frame."""

    action: str
    places: range
    instruction: dis.Instruction
    #: The names of a call's keywords, before Python 3.13.
    keywords: tuple[str, ...]
    #: The first place above the stack.
    top: int


@functools.lru_cache(maxsize=1024)
def looks_in(code: CodeType) -> dict[int, Look]:
    """Return the instructions that look at something, by the offset of their event."""
    instructions = list(dis.get_instructions(code))
    depths = stack_depths(code, instructions)
    bottom = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    looks, keywords, prefix = {}, (), None
    for instruction in instructions:
        name, offset, arg = instruction.opname, instruction.offset, instruction.arg or 0
        if name == "EXTENDED_ARG":
            prefix = offset if prefix is None else prefix
            continue
        if name == "PRECALL":
            prefix = None
            continue
        if name == "BINARY_OP" and instruction.argrepr == "[]":
            name = "BINARY_SUBSCR"
        if name in LOOKS and offset in depths:
            action, count = LOOKS[name]
            top = arg + 1 if name.endswith("DEREF") else bottom + depths[offset]
            places = range(top - (count(arg) if callable(count) else count), top)
            # Python 3.11 gives one event for an instruction and its prefix.
            event = prefix if prefix is not None and _MINOR == 11 else offset
            looks[event] = Look(action, places, instruction, keywords, bottom + depths[offset])
        keywords, prefix = code.co_consts[arg] if name == "KW_NAMES" else (), None
    return looks


def stack_depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """Return the depth of the stack before each instruction that can be reached, by offset."""
    index = {instruction.offset: i for i, instruction in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *[(entry.target, entry.depth + 1 + entry.lasti) for entry in handlers]]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for this in instructions[index[offset] :]:
            if this.offset in depths:
                break
            depths[this.offset] = depth
            if this.opcode in _JUMPS and this.opname != "END_ASYNC_FOR":
                effect = dis.stack_effect(this.opcode, this.arg, jump=True)
                pending.append((this.argval, depth + effect))
            if this.opname.startswith(_ENDS):
                break
            depth += _effect(this)
    return depths


def _effect(instruction: dis.Instruction) -> int:
    """Return how the depth changes. Older versions misstate it for a few instructions."""
    if instruction.opname == "CALL":
        return -1 - (instruction.arg or 0)
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    return {"RETURN_GENERATOR": 1, "PRECALL": 0}.get(instruction.opname, effect)


_Words = ctypes.c_size_t * 2**24


def words_of(frame: FrameType) -> Any:
    """Return the memory of a frame. It is valid only while that frame runs."""
    return _Words.from_address(_Words.from_address(id(frame))[_FRAME])


def _object(word: int) -> Any:
    return ctypes.cast(word & ~_BORROWED, ctypes.py_object).value


def _holds_object(word: int) -> bool:
    return word > _BORROWED and not word & _NO_OBJECT


def operands(frame: FrameType, places: range) -> list[Any]:
    """Return what lies at `places`, without the empty ones that calls have."""
    words = words_of(frame)[_LOCALS + places.start : _LOCALS + places.stop]
    return [_object(word) for word in words if _holds_object(word)]


def arguments(frame: FrameType) -> list[Any]:
    """Return the named arguments of a frame that has just begun."""
    given = operands(frame, range(frame.f_code.co_argcount))
    # One that an inner function uses has been put in a cell.
    return [x.cell_contents if type(x) is CellType else x for x in given]


def function_of(frame: FrameType) -> FunctionType:
    function: FunctionType = _object(words_of(frame)[_FUNCTION])
    return function


def replace(frame: FrameType, places: range, old: object, new: object) -> None:
    """Put `new` wherever `old` lies among `places`."""
    words = words_of(frame)
    for place in range(_LOCALS + places.start, _LOCALS + places.stop):
        if (word := words[place]) & ~_BORROWED == id(old):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
            words[place] = id(new)
            if not word & _BORROWED:
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
