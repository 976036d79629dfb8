"""Run a PyTorch script unchanged, on gradatim."""

import argparse
import os
import runpy
import sys

from gradatim.torch import accelerate


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gradatim.torch", description=__doc__)
    parser.add_argument("--report", action="store_true", help="say at the end what was compiled")
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, and its arguments")
    options = parser.parse_args()
    script = options.script[0]
    if not os.path.exists(script):
        parser.error(f"there is no file {script!r}")
    # As `python script` would have them.
    sys.argv = options.script
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    with accelerate() as run:
        try:
            runpy.run_path(script, run_name="__main__")
        finally:
            if options.report:
                print(run.report(), file=sys.stderr)


if __name__ == "__main__":
    main()
