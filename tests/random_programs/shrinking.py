"""Make a faulty program smaller, for as long as it shows the same fault."""

import ast
import re
from dataclasses import replace

from random_programs.checks import fault_in
from random_programs.program import names_in

_MOST_TRIALS = 600


def _simpler(text):
    """Yield `text` with an operation replaced by an operand, or with an item of a list removed."""
    for node in ast.walk(ast.parse(text, mode="eval")):
        match node:
            case ast.BinOp(left, _, right):
                parts = [ast.unparse(left), ast.unparse(right)]
            case ast.Call(ast.Attribute(ast.Name("xp")), args):
                parts = map(ast.unparse, args)
            case ast.List(items) if len(items) > 1:
                parts = [ast.unparse(ast.List([x for x in items if x is not it])) for it in items]
            case _:
                continue

        for part in parts:
            if names_in(part):
                part = part if re.fullmatch(r"\w+|\[.*\]", part) else f"({part})"
                yield text[: node.col_offset] + part + text[node.end_col_offset :]


def _renamed(program, old, new):
    def rename(text):
        return re.sub(rf"\b{old}\b", new, text)

    values = {name: rename(text) for name, text in program.values.items() if name != old}
    return replace(program, values=values, results=tuple(map(rename, program.results)))


def _resized(program, old, new):
    inputs = {
        name: text if "sample" in text else re.sub(rf"\b{old}\b", str(new), text)
        for name, text in program.inputs.items()
    }
    return replace(program, inputs=inputs)


def _candidates(program):
    for name in program.values:
        if program.results != (name,):
            yield replace(program, results=(name,))
    if program.dtype != "float64":
        yield replace(program, dtype="float64")
    for name, text in reversed(program.values.items()):
        for read in dict.fromkeys(names_in(text)):
            yield _renamed(program, name, read)
    for name, text in reversed(program.values.items()):
        for simpler in _simpler(text):
            yield replace(program, values=program.values | {name: simpler})
    shapes = " ".join(text for text in program.inputs.values() if "sample" not in text)
    for size in sorted(set(map(int, re.findall(r"\b\d+\b", shapes))), reverse=True):
        for smaller in sorted({2, 3, size // 2, size - 1}):
            if 1 < smaller < size:
                yield _resized(program, size, smaller)


def shrunk(program):
    fault, tried = fault_in(program), set()
    program = replace(program, modes=tuple(mode for mode in program.modes if mode == fault.where))
    while len(tried) < _MOST_TRIALS:
        for candidate in map(type(program).pruned, _candidates(program)):
            if str(candidate) not in tried:
                tried.add(str(candidate))
                found = fault_in(candidate)
                if found and found[:2] == fault[:2]:
                    program = candidate
                    break
        else:
            break
    return program
