"""The names that a function's bytecode reads and assigns."""

import dis
import functools
from collections import Counter
from types import CodeType
from typing import Any, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
DESCRIPTIONS = ("shape", "dtype", "ndim", "size")

#: Stands among the assigned attributes for `container[key] = value`.
ENTRIES = "[]"


class Names(NamedTuple):
    globals: frozenset[str]
    #: With every string constant, which may be given to `getattr`.
    attributes: frozenset[str]
    assigned_globals: frozenset[str]
    assigned_cells: frozenset[str]
    assigned_attributes: frozenset[str]
    #: How many places use each variable, attribute or key for more than its shape or dtype.
    loads: Counter[str]
    #: The same for `name[index]`, where the index is a number, a variable's name, or `None` for
    #: a loop over all the entries or their unpacking.
    entry_loads: Counter[tuple[str, Any]]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))

    def names(*opnames: str) -> frozenset[str]:
        return frozenset(i.argval for i in instructions if i.opname in opnames)

    loads: Counter[str] = Counter()
    for before, this, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        described = after.opname == "LOAD_ATTR" and after.argval in DESCRIPTIONS
        measured = before.argval == "len" and after.opname in ("PRECALL", "CALL")
        key = this.opname == "LOAD_CONST" and isinstance(this.argval, str)
        if key or this.opname in _LOADS or "LOAD_FAST" in this.opname:
            # Newer Pythons join two instructions on local variables into one.
            joined = this.argval if isinstance(this.argval, tuple) else (this.argval,)
            loads.update(joined[this.opname.startswith("STORE") : len(joined) - described])
            loads.subtract(joined[-1:] if measured else ())
    return Names(
        names("LOAD_GLOBAL", "LOAD_NAME"),
        names("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
        | {constant for constant in code.co_consts if isinstance(constant, str)},
        names("STORE_GLOBAL"),
        names("STORE_DEREF"),
        names("STORE_ATTR") | ({ENTRIES} if names("STORE_SUBSCR") else set()),
        loads,
        _entry_loads(instructions),
    )


def _entry_loads(instructions: list[dis.Instruction]) -> Counter[tuple[str, Any]]:
    words: list[tuple[str, Any]] = []
    for i in instructions:
        if "LOAD" in i.opname:
            joined = "FAST" in i.opname and isinstance(i.argval, tuple)
            words += [("load", value) for value in (i.argval if joined else [i.argval])]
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
