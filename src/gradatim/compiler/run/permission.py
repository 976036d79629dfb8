"""Whether this process may run the code that it generates."""

import ctypes
import functools
import mmap
import sys
import warnings


@functools.cache
def may_run_generated_code() -> bool:
    """Return whether it may, and warn once if not. LLVM itself would end the process."""
    if _can_make_memory_executable():
        return True
    warnings.warn(
        "This system denies executable memory, so gradatim runs on NumPy, which is slower. "
        "Lift the policy (such as systemd's MemoryDenyWriteExecute) for native speed.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def _can_make_memory_executable() -> bool:
    if sys.platform == "win32":
        return True
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return not protect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
