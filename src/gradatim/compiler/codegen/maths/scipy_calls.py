"""Call SciPy's compiled special functions from a kernel, one lane at a time."""

import ctypes
import functools
import re

from gradatim.compiler.codegen.builder import Value


@functools.cache
def _symbol(name: str, arity: int) -> str:
    """Tell the linker where SciPy's function of doubles is, and return its name there."""
    import llvmlite.binding as llvm
    from scipy import LowLevelCallable
    from scipy.special import cython_special

    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # Cython exports one version for each type, and gives them all a flag as a last argument.
    wanted = f"double ({'double, ' * arity}int __pyx_skip_dispatch)"
    for exported, capsule in cython_special.__pyx_capi__.items():
        named = re.fullmatch(rf"(__pyx_fuse[_\d]+)?{name}", exported)
        if named and LowLevelCallable(capsule).signature == wanted:
            symbol = f"gradatim_scipy_{name}"
            llvm.add_symbol(symbol, address_of(capsule, wanted.encode()))
            return symbol
    raise RuntimeError(f"This SciPy has no compiled {name} of doubles. Use backend='numpy'.")


def each_lane(name: str, *args: Value) -> Value:
    """Apply `scipy.special.name` to doubles, in a helper that keeps its callers short."""
    write = functools.partial(_call_lane_by_lane, _symbol(name, len(args)))
    return args[0].builder.call_helper(f"each_scipy_{name}", write, *args)


def _call_lane_by_lane(symbol: str, *args: Value) -> Value:
    result, body, lanes = args[0], args[0].builder, args[0].lanes
    body.declarations.add(f"declare double @{symbol}({'double, ' * len(args)}i32)")
    for lane in range(lanes):
        scalars = ", ".join(str(x.shuffle([lane]) if lanes > 1 else x) for x in args)
        value = body.emit(f"call double @{symbol}({scalars}, i32 0)", "double")
        if lanes > 1:
            value = body.emit(f"insertelement {result}, {value}, i32 {lane}", "double", lanes)
        result = value
    return result
