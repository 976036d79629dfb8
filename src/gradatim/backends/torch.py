"""PyTorch as an engine: the planned program runs operator by operator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradatim.backends.engine import Engine, OnDevice, import_extra
from gradatim.backends.torch_names import RULES, namespace
from gradatim.ir import Array, Graph
from gradatim.ir.locks import Lock

torch = import_extra("torch", "backend='torch'")
# The precision of products is one setting for all threads.
_settings = Lock()


@contextlib.contextmanager
def _full_precision(device: Any) -> Iterator[None]:
    """Turn off TF32, bfloat16 and autocast for the block, whatever the user has chosen."""
    products = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul
    with _settings.held, torch.autocast(device.type, enabled=False):
        chosen = products.fp32_precision
        if chosen in ("none", "ieee"):
            yield
            return
        products.fp32_precision = "ieee"
        try:
            yield
        finally:
            products.fp32_precision = chosen


class Torch(Engine):
    name = "torch"

    def __init__(self, device: Any) -> None:
        self.device = device
        self.xp = namespace(device)
        self.rules = RULES

    def put(self, array: Array) -> Any:
        return torch.from_numpy(np.array(array, order="C")).to(self.device)

    def get(self, array: Any) -> Array:
        value: Array = array.numpy(force=True)
        return value

    def prepared(self, evaluate: OnDevice, graph: Graph) -> OnDevice:
        def run(*arrays: Any) -> Any:
            with _full_precision(self.device):
                return evaluate(*arrays)

        return run


_engine = functools.cache(Torch)


def engine_on(device: Any) -> Engine:
    """Return the engine for what `torch.device` takes, or for PyTorch's default device."""
    try:
        name = str(device).replace("gpu", "cuda") if isinstance(device, str) else device
        # An array that lies there has the device's full name, and shows that it exists.
        return _engine(torch.empty(0, device=name).device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"The torch backend has no device {device!r}: {error}") from None
