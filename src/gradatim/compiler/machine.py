"""Turn LLVM text into machine code, each kernel once."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gradatim.compiler.builder import Builder
from gradatim.compiler.calls import Kernel
from gradatim.compiler.target import Target

_RECENT_MODULES = 64
#: Where an array object keeps the address of its data. That is part of NumPy's ABI.
_DATA_OFFSET = object.__basicsize__
#: Where a tuple keeps its items.
ITEMS_OFFSET = tuple.__basicsize__


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    probe = (np.empty(1),)
    array = ctypes.c_void_p.from_address(id(probe) + ITEMS_OFFSET).value
    if (
        array != id(probe[0])
        or ctypes.c_void_p.from_address(array + _DATA_OFFSET).value != probe[0].ctypes.data
    ):
        raise RuntimeError("This Python lays out arrays in an unknown way. Use backend='numpy'.")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _target_machine(target: Target) -> Any:
    found = _llvm().Target.from_triple(target.triple)
    return found.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def object_code(text: str, target: Target) -> bytes:
    """Compile a module. The text is written as it should run, so no IR pass is needed."""
    # Without the width, LLVM splits 512-bit vectors in two.
    attributes = (
        f'attributes #0 = {{ nounwind "min-legal-vector-width"="{8 * target.vector_bytes}" }}'
    )
    llvm = _llvm()
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(
            f'target triple = "{target.triple}"\n{text}\n{attributes}', context
        ) as module,
    ):
        module.verify()
        code: bytes = _target_machine(target).emit_object(module)
    return code


def kernel_module(kernels: Sequence[Kernel]) -> str:
    """Return the text of a module with one function for each kernel, named by its position."""
    definitions, declarations = [], set()
    for index, kernel in enumerate(kernels):
        builder = Builder(_DATA_OFFSET)
        kernel.emit(builder)
        definitions.append(builder.definition(f"kernel{index}"))
        declarations |= builder.declarations
    return "\n".join([*definitions, *sorted(declarations)])


class Module:
    """Machine code in memory, which stays there while this object lives."""

    #: How many modules this process has generated.
    generated = 0

    def __init__(self, text: str, target: Target) -> None:
        llvm = _llvm()
        Module.generated += 1
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code(text, target)))
        self._engine.finalize_object()
        self.kernels: dict[Kernel, int] = {}

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        return address


class Loaded(NamedTuple):
    module: Module
    address: int


_modules: WeakValueDictionary[tuple[Kernel, Target], Module] = WeakValueDictionary()
_recent: deque[Module] = deque(maxlen=_RECENT_MODULES)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load(kernels: Iterable[Kernel], target: Target) -> dict[Kernel, Loaded]:
    """Return the machine code of `kernels`, generating what no living program has."""
    with _lock:
        found = {kernel: _modules.get((kernel, target)) for kernel in dict.fromkeys(kernels)}
        missing = [kernel for kernel, module in found.items() if module is None]
        if missing:
            new = Module(kernel_module(missing), target)
            for index, kernel in enumerate(missing):
                new.kernels[kernel] = new.address(f"kernel{index}")
                found[kernel] = _modules[kernel, target] = new
            _recent.append(new)
    return {
        kernel: Loaded(module, module.kernels[kernel]) for kernel, module in found.items() if module
    }
