"""Turn LLVM text into machine code, each kernel once."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gradatim.compiler.codegen.builder import Builder
from gradatim.compiler.codegen.calls import Kernel
from gradatim.compiler.run import disk_cache
from gradatim.compiler.target import Target

_RECENT_MODULES = 64
_CODE_OPTIONS = {"opt": 2, "jit": True}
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
    return found.create_target_machine(target.cpu, target.features, **_CODE_OPTIONS)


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


class Source(NamedTuple):
    """LLVM text in which the function that matters is called `@SELF`."""

    definition: str
    declarations: frozenset[str] = frozenset()

    @staticmethod
    def of(kernel: Kernel) -> Source:
        builder = Builder(_DATA_OFFSET)
        kernel.emit(builder)
        return Source(builder.definition("SELF"), frozenset(builder.declarations))

    def name(self, target: Target) -> str:
        """Return a name that stands for all that its machine code depends on."""
        text = self.definition, sorted(self.declarations)
        key = repr((*text, target, _CODE_OPTIONS, _llvm().llvm_version_info))
        return f"gradatim_{hashlib.sha256(key.encode()).hexdigest()[:40]}"


def module_text(sources: Mapping[str, Source]) -> str:
    definitions = [
        source.definition.replace("@SELF", f"@{name}") for name, source in sources.items()
    ]
    return "\n".join([*definitions, *sorted({d for s in sources.values() for d in s.declarations})])


class Module:
    """Machine code in memory, which stays there while this object lives."""

    #: How many modules this process has generated, and not found on disk.
    generated = 0

    def __init__(self, code: bytes, target: Target) -> None:
        llvm = _llvm()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.kernels: dict[Kernel, int] = {}

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        return address


def modules_for(sources: Mapping[str, Source], target: Target) -> dict[str, Module]:
    """Return a module that defines each named function, from the disk cache or newly generated."""
    codes = disk_cache.read(list(sources))
    missing = {name: source for name, source in sources.items() if name not in codes}
    if missing:
        code = object_code(module_text(missing), target)
        Module.generated += 1
        disk_cache.write(list(missing), code)
        codes |= dict.fromkeys(missing, code)
    modules = {code: Module(code, target) for code in set(codes.values())}
    return {name: modules[code] for name, code in codes.items()}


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
        sources = {kernel: Source.of(kernel) for kernel, module in found.items() if module is None}
        names = {kernel: source.name(target) for kernel, source in sources.items()}
        modules = modules_for({names[k]: s for k, s in sources.items()}, target) if names else {}
        for kernel, name in names.items():
            modules[name].kernels[kernel] = modules[name].address(name)
            found[kernel] = _modules[kernel, target] = modules[name]
        _recent.extend(set(modules.values()))
    return {
        kernel: Loaded(module, module.kernels[kernel]) for kernel, module in found.items() if module
    }
