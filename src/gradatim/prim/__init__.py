"""The four transforms of static programs, and the primitives that they work on."""

from gradatim.prim import ops
from gradatim.prim.switch import disable_prim, enable_prim, prim_enabled
from gradatim.prim.transforms import orig2prim, prim2orig
from gradatim.static.derivatives import linearize, transpose

__all__ = [
    "disable_prim",
    "enable_prim",
    "linearize",
    "ops",
    "orig2prim",
    "prim2orig",
    "prim_enabled",
    "transpose",
]
