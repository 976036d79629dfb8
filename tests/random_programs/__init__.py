"""Seeded random programs with nested derivatives, over the whole table of operators.

    program = generated(seed)     # generator.py, from the forms in forms.py and the table
    fault = fault_in(program)     # checks.py: against references.py, and in each of modes.py
    print(shrunk(program))        # shrinking.py: a small script that shows the same fault

tests/test_random_programs.py tries a few seeds, and tests/long_run.py any number.
"""

from random_programs.checks import fault_in
from random_programs.generator import generated
from random_programs.program import Program
from random_programs.shrinking import shrunk

__all__ = ["Program", "fault_in", "generated", "report", "shrunk"]


def report(seed, kind=None):
    """Return what is wrong with the program of this seed, and its shrunk source, or `None`."""
    program = generated(seed, kind)
    if fault_in(program) is None:
        return None
    program = shrunk(program)
    return f"{fault_in(program)}\n{program}"
