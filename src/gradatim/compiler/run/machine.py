"""Turn LLVM text into machine code, each kernel once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gradatim.compiler.codegen.builder import Builder
from gradatim.compiler.codegen.calls import Kernel
from gradatim.compiler.run import disk_cache
from gradatim.compiler.run.cores import avoid_core, current_core
from gradatim.compiler.target import Target

_RECENT_MODULES = 64
# Compiling takes time in proportion to the lines, and a function or a module counts as so many.
_LINES_PER_FUNCTION, _LINES_PER_THREAD = 30, 600
_CODE_OPTIONS = {"opt": 2, "jit": True}
#: Where an array object keeps the address of its data. That is part of NumPy's ABI.
_DATA_OFFSET = object.__basicsize__
#: Where a tuple keeps its items.
ITEMS_OFFSET = tuple.__basicsize__


def immortal(value: Any) -> Any:
    """Keep `value` through interpreter shutdown, when native code may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def python_function(name: str, result: Any, *args: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *args)(function_address(getattr(ctypes.pythonapi, name)))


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
        return _emit_object(_target_machine(target), module)


def _emit_object(machine: Any, module: Any) -> bytes:
    """Do what `machine.emit_object` does, but let other threads do so too.

    llvmlite has one lock for all its calls. LLVM needs none where, as here, a thread has a context
    and a target machine of its own.
    """
    ffi = _llvm().ffi
    unlocked = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    if unlocked is None:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        if not (buffer := unlocked(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _object_codes(texts: Sequence[str], target: Target) -> list[bytes]:
    """Compile modules, each in a thread of its own."""
    codes: dict[str, bytes] = {}

    def compile(text: str, busy_core: int | None = None) -> None:
        avoid_core(busy_core)
        # The caller repeats whatever fails, and so raises its error.
        with contextlib.suppress(Exception):
            codes[text] = object_code(text, target)

    core = current_core()
    helpers = [threading.Thread(target=compile, args=[text, core]) for text in texts[1:]]
    try:
        # The system may refuse a thread, and so does an interpreter that is shutting down.
        with contextlib.suppress(RuntimeError):
            for helper in helpers:
                helper.start()
        compile(texts[0])
    finally:
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return [codes.get(text) or object_code(text, target) for text in texts]


class Source(NamedTuple):
    """LLVM text in which the function that matters is called `@SELF`."""

    definition: str
    declarations: frozenset[str] = frozenset()

    @staticmethod
    def of(kernel: Kernel | Source) -> Source:
        if isinstance(kernel, Source):
            return kernel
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
        self.kernels: dict[Kernel | Source, int] = {}

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        return address


def _shares(sources: Mapping[str, Source], threads: int) -> list[dict[str, Source]]:
    """Divide functions among modules that take about as long to compile."""
    lines = {
        name: source.definition.count("\n") + _LINES_PER_FUNCTION
        for name, source in sources.items()
    }
    count = min(threads, len(sources), 1 + sum(lines.values()) // _LINES_PER_THREAD)
    shares: list[dict[str, Source]] = [{} for _ in range(count)]
    for name in sorted(sources, key=lines.__getitem__, reverse=True):
        min(shares, key=lambda share: sum(map(lines.__getitem__, share)))[name] = sources[name]
    return shares


def modules_for(
    sources: Mapping[str, Source], target: Target, threads: int = 1
) -> dict[str, Module]:
    """Return a module that defines each named function, from the disk cache or newly generated."""
    codes = disk_cache.read(list(sources))
    missing = {name: source for name, source in sources.items() if name not in codes}
    if shares := _shares(missing, threads):
        generated = _object_codes(list(map(module_text, shares)), target)
        for share, code in zip(shares, generated, strict=True):
            Module.generated += 1
            disk_cache.write(list(share), code)
            codes |= dict.fromkeys(share, code)
    modules = {code: Module(code, target) for code in set(codes.values())}
    return {name: modules[code] for name, code in codes.items()}


class Loaded(NamedTuple):
    module: Module
    address: int


_modules: WeakValueDictionary[tuple[Kernel | Source, Target], Module] = WeakValueDictionary()
_recent: deque[Module] = deque(maxlen=_RECENT_MODULES)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def load(
    kernels: Iterable[Kernel | Source], target: Target, threads: int = 1
) -> dict[Kernel | Source, Loaded]:
    """Return the machine code of `kernels`, generating what no living program has."""
    with _lock:
        found = {kernel: _modules.get((kernel, target)) for kernel in dict.fromkeys(kernels)}
        sources = {kernel: Source.of(kernel) for kernel, module in found.items() if module is None}
        names = {kernel: source.name(target) for kernel, source in sources.items()}
        named = {names[kernel]: source for kernel, source in sources.items()}
        modules = modules_for(named, target, threads) if named else {}
        for kernel, name in names.items():
            modules[name].kernels[kernel] = modules[name].address(name)
            found[kernel] = _modules[kernel, target] = modules[name]
        _recent.extend(set(modules.values()))
    return {
        kernel: Loaded(module, module.kernels[kernel]) for kernel, module in found.items() if module
    }
