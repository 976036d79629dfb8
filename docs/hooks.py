"""MkDocs hooks: the README is the home page, and the reference comes from the docstrings."""

import importlib
import inspect
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import gradatim as gd

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def _namespaces(name: str, module: types.ModuleType) -> dict[str, dict[str, Any]]:
    """Return the public members of a module, and of each one inside it."""
    found: dict[str, dict[str, Any]] = {name: {}}
    for key in sorted(module.__all__, key=str.lower):
        if isinstance(value := getattr(module, key), types.ModuleType):
            found |= _namespaces(f"{name}.{key}", value)
        else:
            found[name][key] = value
    return found


NAMESPACES = _namespaces("gd", gd)
NAMESPACES |= _namespaces("gradatim.torch", importlib.import_module("gradatim.torch"))


def _signature(function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return re.sub(
        r"<function (\w+) at \w+>|<object object at \w+>", _name, str(inspect.Signature(plain))
    )


def _name(default: re.Match[str]) -> str:
    return default[1] or "…"


def _docstring(value: Any) -> str:
    paragraphs = (inspect.getdoc(value) or "").split("\n\n")
    return "\n\n".join(f"```python\n{x}\n```" if x.startswith(">>>") else x for x in paragraphs)


def _entry(level: str, name: str, value: Any) -> Iterator[str]:
    yield f"{level} `{name}`"
    if not isinstance(value, type) or inspect.isfunction(value.__init__):
        yield f"```python\n{name}{_signature(value)}\n```"
    yield _docstring(value)


def _reference(name: str, members: dict[str, Any]) -> Iterator[str]:
    yield f"# `{name}`"
    if constants := [f"`{key}`" for key, value in members.items() if not callable(value)]:
        yield f"Constants: {', '.join(constants)}."
    listed = [x for members in NAMESPACES.values() for x in members.values() if isinstance(x, type)]
    for key, value in members.items():
        if callable(value):
            yield from _entry("##", f"{name}.{key}", value)
        if isinstance(value, type):
            # What a public base defines is listed there.
            skipped = {x for base in value.__mro__[1:] if base in listed for x in base.__mro__}
            own = [x for x in value.__mro__ if x not in skipped and "gradatim" in x.__module__]
            for method in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
                if inspect.isfunction(member := getattr(value, method, None)):
                    yield from _entry("###", f"{key}.{method}", member)
                elif isinstance(member, property) and member.__doc__:
                    yield from (f"### `{key}.{method}`", _docstring(member))


def _on_the_site(text: str) -> str:
    """Point the links of a page in the project's root to the site's pages, or drop them."""
    text = re.sub(r"\[([^]]*)\]\((?!docs/|https?:|#|CHANGELOG)[^)]*\)", r"\1", text)
    return text.replace("](docs/", "](")


def on_config(config: MkDocsConfig) -> None:
    pages = re.findall(r"^\| \[(.*?)\]\(docs/(.*?\.md)\)", README, re.MULTILINE)
    config.nav = [
        {"Home": "index.md"},
        {"Manual": [{title: path} for title, path in pages]},
        {"Reference": [{name: f"reference/{name}.md"} for name in NAMESPACES]},
        {"Changelog": "CHANGELOG.md"},
    ]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        f"reference/{name}.md": "\n\n".join(_reference(name, x)) for name, x in NAMESPACES.items()
    }
    pages["index.md"] = _on_the_site(README)
    pages["CHANGELOG.md"] = _on_the_site((ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files
