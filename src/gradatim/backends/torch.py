"""PyTorch as an engine. On CUDA the program is captured once, and replayed as one launch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradatim.backends.engine import Engine, OnDevice
from gradatim.backends.torch_names import RULES, namespace
from gradatim.extras import import_extra
from gradatim.ir import Array, Graph, toposort
from gradatim.ir.locks import Lock
from gradatim.primitives.fourier import Fourier
from gradatim.primitives.linalg.base import OnMatrices
from gradatim.primitives.linalg.series import expm

torch = import_extra("torch", "backend='torch'")
# The precision of products is one setting for all threads, and so is a capture.
_settings = Lock()


# The public properties call these, but that of all of mkldnn writes to the generic setting.
_precision, _set_precision = (
    torch._C._get_fp32_precision_getter,
    torch._C._set_fp32_precision_setter,
)


def _own_precision(levels: Sequence[tuple[str, str]]) -> str:
    """Return what the first of `levels` is set to. Where that is "none", PyTorch shows the next."""
    shown: str = _precision(*levels[0])
    if len(levels) == 1 or _precision(*levels[1]) != shown:
        return shown
    above = _own_precision(levels[1:])
    _set_precision(*levels[1], "ieee")
    inherits = _precision(*levels[0]) == "ieee"
    _set_precision(*levels[1], above)
    return "none" if inherits else shown


@contextlib.contextmanager
def _full_precision(device: Any) -> Iterator[None]:
    """Turn off TF32, bfloat16 and autocast for the block, whatever the user has chosen."""
    backend = "cuda" if device.type == "cuda" else "mkldnn"
    with _settings.held, torch.autocast(device.type, enabled=False):
        if _precision(backend, "matmul") in ("none", "ieee"):
            yield
            return
        chosen = _own_precision([(backend, "matmul"), (backend, "all"), ("generic", "all")])
        _set_precision(backend, "matmul", "ieee")
        try:
            yield
        finally:
            _set_precision(backend, "matmul", chosen)


class _Replay:
    """Runs `evaluate` as a CUDA graph from the second call on, if it never waits for the host."""

    def __init__(self, evaluate: OnDevice, device: Any) -> None:
        self._evaluate = evaluate
        self._device = device
        self._calls = 0
        self._graph: Any = None

    def __call__(self, *arrays: Any) -> Any:
        with _settings.held, torch.cuda.device(self._device):
            if self._calls == 1:
                self._capture(arrays)
            if self._graph is None:
                results = self._evaluate(*arrays)
                self._calls += 1
                return results
            _copy_all(self._inputs, arrays)
            self._graph.replay()
            # The next replay writes to the same memory.
            results = list(map(torch.empty_like, self._outputs))
            _copy_all(results, self._outputs)
            return results

    def _capture(self, arrays: Any) -> None:
        self._calls += 1
        graph = torch.cuda.CUDAGraph()
        # Tensors made in inference mode can't be written to outside it.
        with torch.inference_mode(False):
            self._inputs = [torch.empty_like(x.contiguous()).copy_(x) for x in arrays]
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = [x.contiguous() for x in self._evaluate(*self._inputs)]
        self._graph = graph


def _copy_all(targets: Any, sources: Any) -> None:
    if targets:
        torch._foreach_copy_(targets, list(sources))


class Torch(Engine):
    name = "torch"

    def __init__(self, device: Any) -> None:
        self.device = device
        self.xp = namespace(device)
        # PyTorch's own exponential loses up to seven digits.
        self.rules = RULES | {"expm_p": functools.partial(expm.by_series, self.xp)}

    def put(self, array: Array) -> Any:
        return torch.from_numpy(np.array(array, order="C")).to(self.device)

    def get(self, array: Any) -> Array:
        value: Array = array.numpy(force=True)
        return value

    def prepared(self, evaluate: OnDevice, graph: Graph) -> OnDevice:
        def run(*arrays: Any) -> Any:
            with _full_precision(self.device):
                return evaluate(*arrays)

        return _Replay(run, self.device) if self.device.type == "cuda" and _replays(graph) else run


def _replays(graph: Graph) -> bool:
    """Whether the graph can be captured. Solvers and transforms plan on the host as they go."""
    return not any(isinstance(node.op, OnMatrices | Fourier) for node in toposort(graph.outputs))


_engine = functools.cache(Torch)


def engine_on(device: Any) -> Engine:
    """Return the engine for what `torch.device` takes, or for PyTorch's default device."""
    try:
        name = str(device).replace("gpu", "cuda") if isinstance(device, str) else device
        # An array that lies there has the device's full name, and shows that it exists.
        return _engine(torch.empty(0, device=name).device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"The torch backend has no device {device!r}: {error}") from None
