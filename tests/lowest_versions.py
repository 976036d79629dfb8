"""Print a pin for the lowest version of each dependency, and of the optional ones named."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
optional = [line for lines in project["optional-dependencies"].values() for line in lines]
extras = [line for line in optional if line.partition(">=")[0] in sys.argv[1:]]
print(*[line.replace(">=", "==") for line in project["dependencies"] + extras])
