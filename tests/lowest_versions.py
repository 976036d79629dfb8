"""Print a pin for the lowest version of each dependency, and of the extras that are named."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [line for name in sys.argv[1:] for line in project["optional-dependencies"][name]]
print(*[line.replace(">=", "==") for line in project["dependencies"] + extras])
