"""Compare the CPU time of `import gradatim` with that of `import numpy`, in fresh processes."""

import os
import statistics
import tempfile

from timing import import_seconds

RUNS = 15


def main():
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        import_seconds("gradatim", environment)
        pairs = [
            [import_seconds(package, environment) for package in ("numpy", "gradatim")]
            for _ in range(RUNS)
        ]
    numpy, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"numpy {numpy * 1e3:.0f} ms, gradatim {ours * 1e3:.0f} ms: {ours / numpy:.2f} times")


if __name__ == "__main__":
    main()
