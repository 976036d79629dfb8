"""`accelerate`: a block in which PyTorch's calls are recorded and compiled."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from gradatim.torch.runs import Ledger, Run, ledgers

#: We use some of PyTorch's private names, so any other version runs as it would without us.
_VERSIONS = ("2.11", "2.12", "2.13")
_BACKENDS = (None, "native", "numpy", "jax", "torch")
_owner = threading.RLock()


class accelerate(contextlib.ContextDecorator):
    """Run the PyTorch code of a `with` block, or of a decorated function, on gradatim.

    `backend=None` is native code for CPU tensors, and `"torch"` on their own device for others.
    With `strict`, work that needs a gradient and would fall back on PyTorch raises instead.

    >>> import torch, gradatim.torch
    >>> w = torch.tensor(3.0, requires_grad=True)
    >>> with gradatim.torch.accelerate() as run:
    ...     (slope,) = torch.autograd.grad(w**3, w, create_graph=True)
    ...     slope.backward()
    >>> w.grad.item(), run.compiled, run.fallbacks
    (18.0, 1, 0)
    """

    def __init__(self, backend: str | None = None, strict: bool = False) -> None:
        if backend not in _BACKENDS:
            hint = " As a decorator, write @accelerate()." if callable(backend) else ""
            raise ValueError(f"accelerate: backend must be in {_BACKENDS}, got {backend!r}.{hint}")
        self._ledger = Ledger(backend, strict)
        self._blocks: dict[int, list[contextlib.AbstractContextManager[None]]] = {}

    def __enter__(self) -> Run:
        block = _block(self._ledger)
        block.__enter__()
        self._blocks.setdefault(threading.get_ident(), []).append(block)
        return self._ledger.run

    def __exit__(self, *exception: object) -> None:
        self._blocks[threading.get_ident()].pop().__exit__(None, None, None)


@contextlib.contextmanager
def _block(ledger: Ledger) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        reason = None
        if ".".join(torch.__version__.split(".")[:2]) not in _VERSIONS:
            reason = f"PyTorch {torch.__version__} is not one of {', '.join(_VERSIONS)}"
        elif not _owner.acquire(blocking=False):
            reason = "another thread is inside accelerate()"
        if reason:
            ledger.refuse(reason)
            warnings.warn(f"This block runs on PyTorch, because {reason}.", stacklevel=4)
            yield
            return
        stack.callback(_owner.release)
        from gradatim.torch import patches, replay, sources

        if len(ledgers) == 1:
            stack.enter_context(patches.installed())
            stack.callback(sources.StepStart.begin)
            stack.callback(replay.run_all_on_pytorch)
            sources.StepStart.begin()
        ledgers.append(ledger)
        stack.callback(ledgers.pop)
        yield
