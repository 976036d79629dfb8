"""Programs that are recorded first, and then listed, transformed, run or saved."""

from gradatim.static.derivatives import forward_grad, gradients
from gradatim.static.executor import Executor
from gradatim.static.files import load, save
from gradatim.static.program import Program, data, program_guard

__all__ = [
    "Executor",
    "Program",
    "data",
    "forward_grad",
    "gradients",
    "load",
    "program_guard",
    "save",
]
