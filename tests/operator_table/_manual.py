"""The generated part of docs/operators.md. `make docs` writes it."""

import inspect
from collections import defaultdict
from pathlib import Path

from operator_table import families, public_operators

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- `make docs` writes the rest of this page from tests/operator_table. -->\n"
_NAMESPACES = ("linalg", "fft", "special", "nn.functional")


def _row(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _call(name, function):
    def shown(parameter):
        default = parameter.default
        if default is parameter.empty:
            return str(parameter.replace(annotation=parameter.empty))
        plain = type(default).__module__ == "builtins" and not callable(default)
        return f"{parameter.name}={default!r}" if plain else f"{parameter.name}=…"

    parameters = inspect.signature(function).parameters.values()
    return f"`{name.rpartition('.')[2]}({', '.join(map(shown, parameters))})`"


def _summary(function):
    sentence = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
    return sentence.removeprefix("Return ")


def _section(name, function):
    namespace = name.rpartition(".")[0]
    if namespace:
        return 1 + _NAMESPACES.index(namespace), f"`gd.{namespace}`"
    return 0, function.__module__.rpartition(".")[2].replace("_", " ").capitalize()


def notes():
    modules = families().values()
    return {name: note for family in modules for name, note in getattr(family, "NOTES", {}).items()}


def page():
    """Return the page as it should be."""
    sharing, sections = defaultdict(list), defaultdict(list)
    for name, note in sorted(notes().items()):
        sharing[note].append(f"`{name}`")
    for name, function in sorted(public_operators().items()):
        sections[_section(name, function)].append(_row(_call(name, function), _summary(function)))
    lines = [PAGE.read_text(encoding="utf-8").partition(MARK)[0], MARK]
    lines += ["\n| Operator | Convention |\n|---|---|\n"]
    lines += [_row(", ".join(names), note) for note, names in sharing.items()]
    for (_, title), rows in sorted(sections.items()):
        lines += [f"\n## {title}\n\n| Call | Gives |\n|---|---|\n", *rows]
    return "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
