"""A pytest plugin for aarch64 Linux: generate, link and run Mach-O code for Apple's M1.

It acts on pytest's own process, and not on those that tests start.
"""

import ctypes
import re

import llvmlite.binding as llvm

_from_data, _process = llvm.ObjectFileRef.from_data, ctypes.CDLL(None)


def _with_symbols_resolved(code):
    """Mach-O puts an underscore before each name, which LLVM takes off only on macOS itself."""
    for name in map(bytes.decode, re.findall(rb"\0_(\w+)(?=\0)", code)):
        in_process = ctypes.cast(getattr(_process, name, None), ctypes.c_void_p).value
        if address := llvm.address_of_symbol(name) or in_process:
            llvm.add_symbol(f"_{name}", address)
    return _from_data(code)


llvm.ObjectFileRef.from_data = _with_symbols_resolved
llvm.get_process_triple = lambda: "arm64-apple-darwin23.0.0"
llvm.get_host_cpu_name = lambda: "apple-m1"
llvm.get_host_cpu_features = llvm.targets.FeatureMap
