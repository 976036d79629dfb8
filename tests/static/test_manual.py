import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "static.md"


def test_each_listing_in_the_manual_is_what_its_code_prints(capsys):
    scope, listings = {}, 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(block, scope)
        else:
            assert capsys.readouterr().out == block
            listings += 1
    assert listings == 7
