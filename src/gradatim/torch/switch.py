"""When the recording mode is on PyTorch's stack."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import _get_current_function_mode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from gradatim.torch.dispatch import make_all_real
from gradatim.torch.gradients import end_step
from gradatim.torch.interception import RecordingMode
from gradatim.torch.lazy import disguised
from gradatim.torch.runs import current

_C = torch._C


class ModeSwitch:
    """Takes the mode off where it would only cost time: in an optimiser, and during a pause."""

    def __init__(self) -> None:
        self._mode, self._on = RecordingMode(), False
        self._thread, self._below = threading.get_ident(), _get_current_function_mode()

    def set(self, on: bool) -> None:
        on = on and not current().paused
        if on is self._on:
            return
        # A backward pass puts back the modes that it started with.
        if threading.get_ident() != self._thread or _C._current_graph_task_id() != -1:
            return
        top = _get_current_function_mode()
        if on and (top is self._below or isinstance(top, DeviceContext | None)):
            _C._push_on_torch_function_stack(self._mode)
            self._on = True
        elif not on and top is self._mode and not disguised:
            _C._pop_torch_function_stack()
            self._on = False

    def remove(self) -> None:
        modes = _get_current_function_mode_stack()
        for _ in modes:
            _C._pop_torch_function_stack()
        for mode in modes:
            if mode is not self._mode:
                _C._push_on_torch_function_stack(mode)

    def without(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self.set(False)
            try:
                return function(*args, **kwargs)
            finally:
                self.set(True)

        return wrapper

    def counting(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap autograd's engine, to see the passes of a pause."""

        def wrapper(
            outputs: Any, seeds: Any, retain: bool, create: bool, *rest: Any, **options: Any
        ) -> Any:
            if disguised:
                make_all_real((outputs, seeds, rest), "a subclass is used where nothing records")
            result = run_backward(outputs, seeds, retain, create, *rest, **options)
            ours = threading.get_ident() == self._thread and _C._current_graph_task_id() == -1
            if current().paused and ours and not self._on and not create:
                end_step(compiled=False)
                self.set(True)
            return result

        return wrapper

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self.set(False)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._recorded(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]) and type(optimizer).__module__.startswith("torch."):
            return (args[0], self._recorded(args[1])), kwargs
        if len(args) > 1 or kwargs:
            self.set(True)  # What another library's optimiser does with these is unknown.
        return None

    def _recorded(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self.set(True)
            result = closure(*args, **kwargs)
            self.set(False)
            return result

        return wrapper
