"""The processor that code is made for."""

import functools
from dataclasses import dataclass
from pathlib import Path

from gradatim.ir.locks import cached_property

_USUAL_L2_BYTES = 512 * 1024


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    l2_bytes: int = _USUAL_L2_BYTES

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @cached_property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or not self.triple.startswith("x86") else 16


@functools.cache
def host() -> Target:
    """Return this machine's processor."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, _l2_bytes())


def _l2_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return _USUAL_L2_BYTES
