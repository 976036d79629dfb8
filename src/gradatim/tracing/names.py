"""The names that a function's bytecode reads and assigns."""

import dis
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
DESCRIPTIONS = ("shape", "dtype", "ndim", "size")
REFLECTION = ("getattr", "vars", "__dict__", "attrgetter")

#: Stands among the assigned attributes for `container[key] = value`.
ENTRIES = "[]"


class Place(NamedTuple):
    """A variable, or an attribute or a key with the last name before it."""

    holder: Any
    name: str


class Names(NamedTuple):
    globals: frozenset[str]
    #: With every string constant, which may be given to `getattr`.
    attributes: frozenset[str]
    cells: frozenset[str]
    assigned_globals: frozenset[str]
    assigned_cells: frozenset[str]
    assigned_attributes: frozenset[str]
    #: How many places use each variable, attribute or key for more than its shape or dtype.
    loads: Counter[str]
    #: The same for `name[index]`, where the index is a number, a variable's name, or `None` for
    #: a loop over all the entries or their unpacking.
    entry_loads: Counter[tuple[str, Any]]
    #: The variables, attributes and keys that a line computes anew from themselves, as `+=` does.
    advanced: frozenset[Place]
    #: Those that are loaded for anything else.
    used: frozenset[Place]
    #: Whether it may read attributes whose names it doesn't spell.
    reflects: bool
    #: The names that it gives to `getattr` or `hasattr`, which may not exist yet.
    sought: frozenset[str]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(i.argval for i in instructions if i.opname in opnames)

    loads: Counter[str] = Counter()
    for before, this, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        described = after.opname == "LOAD_ATTR" and after.argval in DESCRIPTIONS
        measured = before.argval == "len" and after.opname in ("PRECALL", "CALL")
        key = this.opname == "LOAD_CONST" and isinstance(this.argval, str)
        if key or this.opname in _LOADS or "LOAD_FAST" in this.opname:
            joined = _operands(this)
            loads.update(joined[this.opname.startswith("STORE") : len(joined) - described])
            loads.subtract(joined[-1:] if measured else ())
    return Names(
        names("LOAD_GLOBAL", "LOAD_NAME"),
        names("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") | _strings(code.co_consts),
        names("LOAD_DEREF"),
        names("STORE_GLOBAL"),
        names("STORE_DEREF"),
        names("STORE_ATTR") | ({ENTRIES} if names("STORE_SUBSCR") else set()),
        loads,
        _entry_loads(instructions),
        *_advanced_and_used(instructions),
        *_reflection(instructions),
    )


def counters(called: Sequence[Names]) -> set[str]:
    """Return the names that this code advances, and also uses for something else."""
    uses = defaultdict(list)
    for names in called:
        for place in names.used:
            uses[place.name].append((place.holder, names))
    return {
        name
        for names in called
        for holder, name in names.advanced
        for other, user in uses[name]
        # Outside a method, its `self` goes by another name.
        if other == holder or (user is not names and "self" in (holder, other))
    }


def _operands(instruction: dis.Instruction) -> tuple[Any, ...]:
    # Newer Pythons join two instructions on local variables into one.
    joined = "FAST" in instruction.opname and isinstance(instruction.argval, tuple)
    return tuple(instruction.argval) if joined else (instruction.argval,)


def _strings(constant: Any) -> set[str]:
    if isinstance(constant, tuple | frozenset):
        return {text for item in constant for text in _strings(item)}
    return {constant} if isinstance(constant, str) else set()


def _advanced_and_used(
    instructions: list[dis.Instruction],
) -> tuple[frozenset[Place], frozenset[Place]]:
    loaded, stored, augmented = set(), set(), set()
    for at, this in enumerate(instructions[1:-1], 1):
        before, after = instructions[at - 1], instructions[at + 1]
        is_key = this.opname == "LOAD_CONST" and isinstance(this.argval, str)
        is_attribute = this.opname.endswith("_ATTR") and "NULL" not in this.argrepr
        if not (is_key or is_attribute or this.opname.endswith(("_GLOBAL", "_DEREF"))):
            continue
        holder = _operands(instructions[at - 2] if before.opname == "COPY" else before)[-1]
        line = this.positions and this.positions.lineno
        place = line, Place(holder if is_key or is_attribute else None, this.argval)
        if this.opname.startswith("STORE") or (is_key and after.opname == "STORE_SUBSCR"):
            stored.add(place)
        elif (is_key and after.opname == "COPY") or (is_attribute and before.opname == "COPY"):
            augmented.add(place)
        else:
            loaded.add(place)
    advanced, used = augmented | (loaded & stored), loaded - stored
    return frozenset(place for _, place in advanced), frozenset(place for _, place in used)


def _reflection(instructions: list[dis.Instruction]) -> tuple[bool, frozenset[str]]:
    reflects, sought = False, set()
    for at, this in enumerate(instructions):
        if this.opname in _LOADS and this.argval in (*REFLECTION, "hasattr"):
            args = list(itertools.takewhile(_only_loads, instructions[at + 1 :]))
            names = [i.argval for i in args if i.opname == "LOAD_CONST" and type(i.argval) is str]
            sought.update(names[:1])
            spelled = names and "CALL" in instructions[at + 1 + len(args)].opname
            reflects |= not spelled and this.argval != "hasattr"
    return reflects, frozenset(sought)


def _only_loads(instruction: dis.Instruction) -> bool:
    return "LOAD" in instruction.opname


def _entry_loads(instructions: list[dis.Instruction]) -> Counter[tuple[str, Any]]:
    words: list[tuple[str, Any]] = []
    for i in instructions:
        if "LOAD" in i.opname:
            words += [("load", value) for value in _operands(i)]
        elif i.opname == "BINARY_SUBSCR" or i.argrepr == "[]":
            words.append(("index", None))
        else:
            words.append(("each" if i.opname in ("GET_ITER", "UNPACK_SEQUENCE") else "", None))
    counts: Counter[tuple[str, Any]] = Counter()
    for at, (kind, name) in enumerate(words[:-3]):
        (second, index), (third, _), (_, then) = words[at + 1 : at + 4]
        if kind == "load" and isinstance(name, str):
            if second == "each":
                counts[name, None] += 1
            elif (second, third) == ("load", "index") and isinstance(index, int | str):
                counts[name, index] += then not in DESCRIPTIONS
    return counts
