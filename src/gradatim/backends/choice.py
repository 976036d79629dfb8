"""The backends of `gd.jit`, by name."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from gradatim.backends.binding import Unbound, compile_with
from gradatim.backends.compiled import Compiled, NumpyProgram
from gradatim.backends.engine import Engine
from gradatim.backends.native import native_program
from gradatim.compiler.rewrite.writes import split_written_arrays
from gradatim.control.passes import optimise
from gradatim.ir import Graph


def compiler_for(backend: str, device: Any, strict: bool) -> Callable[[Graph], Compiled]:
    """Return the function that compiles a graph for `backend`.

    On the native and NumPy backends, its sizes may be symbols: see `binding.compile_with`.
    """
    if backend in ("jax", "torch"):
        engine: Engine = importlib.import_module(f"gradatim.backends.{backend}").engine_on(device)
        return engine.compile
    if backend not in ("native", "numpy"):
        raise ValueError(
            f"There is no backend {backend!r}. Choose 'native', 'numpy', 'jax' or 'torch'."
        )
    if device not in (None, "cpu"):
        raise ValueError(
            f"The {backend} backend runs on the CPU, not on {device!r}. For other devices, choose "
            "backend='jax' or 'torch'."
        )
    build = builder_for(backend, strict)
    assert build
    return functools.partial(compile_with, build)


def builder_for(backend: str, strict: bool) -> Callable[[Graph], Unbound] | None:
    """Return what compiles a graph without binding its sizes, unless an engine runs it."""
    native = functools.partial(native_program, strict=strict)
    return native if backend == "native" else _numpy_program if backend == "numpy" else None


def _numpy_program(graph: Graph) -> NumpyProgram:
    return NumpyProgram(
        split_written_arrays(optimise(graph)), "Everything runs on NumPy, as asked."
    )
