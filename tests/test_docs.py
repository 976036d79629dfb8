import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import porting_tables
import pytest

import gradatim as gd

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    """Return the file and the anchor of each link within the project."""
    text = re.sub(r"`.*?`", "", prose(page), flags=re.DOTALL)
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def programs():
    """Yield the code of each page as one program, and each recipe as one of its own."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        # Blank lines before a block make a traceback name the page's own lines.
        blocks = [
            "\n" * text.count("\n", 0, block.start(1)) + block[1]
            for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        ]
        if page.name == "recipes.md":
            for block, title in zip(blocks, anchors(page)[1:], strict=True):
                yield pytest.param(page, [block], id=f"{page.name}#{title}")
        else:
            yield pytest.param(page, blocks, id=page.name)


@pytest.mark.parametrize(("page", "blocks"), list(programs()))
def test_the_code_runs(page, blocks):
    gd.seed(0)
    scope = {"__name__": "page"}
    for block in blocks:
        exec(compile(block, page, "exec"), scope)


@each_page
def test_the_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


@each_page
def test_the_names_and_files_that_a_page_mentions_exist(page):
    for name in set(re.findall(r"\bgd(?:\.\w+)+", prose(page))):
        eval(name, {"gd": gd})
    for path in re.findall(r"\b(?:benchmarks|tests|src)/[\w/]+\.py", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert {target for target, _ in links(PAGES[0])} >= {page.resolve() for page in PAGES[1:]}


@pytest.mark.parametrize("library", ["PyTorch", "JAX"])
def test_both_sides_of_a_porting_table_agree(library):
    rows = porting_tables.rows(library)
    assert rows
    for theirs, ours in rows:
        porting_tables.check(library, theirs, ours)


def test_our_side_of_the_table_for_paddle_runs():
    assert [porting_tables.outcome("gradatim", ours) for _, ours in porting_tables.rows("Paddle")]


@pytest.mark.parametrize(
    "name",
    [
        ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(ROOT.glob("src/**/*.py"))
        if ">>> " in path.read_text(encoding="utf-8")
    ],
)
def test_the_examples_in_docstrings_hold(name):
    results = doctest.testmod(importlib.import_module(name), extraglobs={"gd": gd, "np": np})
    assert results.attempted and not results.failed
