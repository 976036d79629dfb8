"""The one device that tensors have. Only compiled functions run elsewhere."""

from typing import Any

CPU = "cpu"
DLPACK_CPU = (1, 0)


def check_device(name: str, device: Any) -> None:
    """Raise unless `device`, an argument of the function `name`, is `None` or the tensors' own."""
    if device is not None and device != CPU:
        raise ValueError(
            f"{name}: the device of a tensor is {CPU!r}, got {device!r}. To compute on another, "
            "use gd.jit(fn, backend=..., device=...)."
        )
