"""Whether a static program's gradients are made of primitives. It is local to each thread."""

from gradatim.static.recording import through_primitives


def enable_prim() -> None:
    """Have `gradients` and `minimize` go through the transforms. This is the default."""
    through_primitives.set(True)


def disable_prim() -> None:
    """Have `gradients` and `minimize` append operator-level VJPs, such as `matmul_grad`."""
    through_primitives.set(False)


def prim_enabled() -> bool:
    """Whether `gradients` and `minimize` go through the transforms."""
    return through_primitives.get()
