"""Compare the CPU time of `import gradatim` with that of `import numpy`, in fresh processes."""

import os
import statistics
import subprocess
import sys
import tempfile

RUNS = 15


def cpu_seconds(package, environment):
    code = f"from time import thread_time as t; start = t(); import {package}; print(t() - start)"
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main():
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        cpu_seconds("gradatim", environment)
        pairs = [
            [cpu_seconds(package, environment) for package in ("numpy", "gradatim")]
            for _ in range(RUNS)
        ]
    numpy, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"numpy {numpy * 1e3:.0f} ms, gradatim {ours * 1e3:.0f} ms: {ours / numpy:.2f} times")


if __name__ == "__main__":
    main()
