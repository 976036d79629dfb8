from public_api import SNAPSHOT, listing

import gradatim as gd


def test_names_and_signatures_are_those_of_the_snapshot():
    pinned, present = set(SNAPSHOT.read_text(encoding="utf-8").splitlines()), set(listing())
    assert sorted(pinned - present) == [], "What is public stays: keep these working as they did."
    assert sorted(present - pinned) == [], "If these are meant to stay for ever, run `make api`."


def test_the_package_shows_only_what_is_public():
    assert {name for name in dir(gd) if not name.startswith("__")} == set(gd.__all__)
