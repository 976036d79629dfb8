"""Put the recording mode into PyTorch for a block, and take it out again."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import _get_current_function_mode

from gradatim.torch import adam
from gradatim.torch.dispatch import make_all_real, on_pytorch
from gradatim.torch.interception import RecordingMode
from gradatim.torch.lazy import Lazy, disguise, is_lazy, is_ordinary, tensors_in, undisguised
from gradatim.torch.runs import current
from gradatim.torch.switch import ModeSwitch

_C, Tensor = torch._C, torch.Tensor


def _opaque(function: Any, what: Callable[[Any], str]) -> Any:
    """Wrap what hands tensors to autograd's C++ code without asking any mode."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        reason = f"{what(args[0] if args else None)} is not supported"
        make_all_real((args, kwargs), reason)
        return on_pytorch(function, args, kwargs, reason)

    return wrapper


_apply = _opaque(
    _C._FunctionBase.__dict__["apply"], lambda f: f"the autograd.Function {f.__name__}"
)
_call_script = _opaque(_C.ScriptFunction.__call__, lambda _: "TorchScript")
_compile = torch.compile
_new_parameter = torch.nn.Parameter.__new__


def _call_script_function(script: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the Python that a function was scripted from, as `torch.compile` does."""
    source = getattr(script, "_torchdynamo_inline", None)
    if source and any(map(is_lazy, tensors_in((args, kwargs)))):
        return source(*args, **kwargs)
    return _call_script(script, *args, **kwargs)


def _subclassing(original: Any, cls_first: bool) -> Any:
    """Wrap a function that gives a view of a tensor another class."""
    opaque = _opaque(original, lambda _: "this way of making a subclass of Tensor")

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 2 or kwargs:
            return opaque(*args, **kwargs)
        tensor, kind = args[::-1] if cls_first else args
        with _C.DisableTorchFunction():
            if not is_lazy(tensor) and not getattr(tensor, "requires_grad", False):
                return original(*args)
        recording = isinstance(_get_current_function_mode(), RecordingMode) and not current().paused
        if recording and isinstance(kind, type) and issubclass(kind, Tensor) and is_ordinary(kind):
            with undisguised([view := Tensor.__getitem__(tensor, ...)]):
                if type(view) is Lazy:
                    disguise(view, kind)
                    return view
        return opaque(*args)

    return wrapper


def _parameter(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    if is_lazy(data):
        make_all_real(data := data.detach(), "")
    return _new_parameter(cls, data, *args, **kwargs)


def _zero_grad(original: Any, switch: ModeSwitch) -> Any:
    def zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
        switch.set(False)
        if set_to_none:
            # PyTorch's wrappers for its profiler and its compiler take five times as long as this.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        else:
            original(optimizer, set_to_none)
        switch.set(True)

    return zero_grad


@contextlib.contextmanager
def installed() -> Iterator[None]:
    switch = ModeSwitch()
    optimizer, adam_module = torch.optim.Optimizer, importlib.import_module("torch.optim.adam")
    replacements = [
        (torch.autograd.function._SingleLevelFunction, "apply", classmethod(_apply)),
        (torch.nn.Parameter, "__new__", staticmethod(_parameter)),
        (optimizer, "zero_grad", _zero_grad(optimizer.zero_grad, switch)),
        (
            torch.autograd,
            "_engine_run_backward",
            switch.counting(torch.autograd._engine_run_backward),
        ),
        (_C.ScriptFunction, "__call__", _call_script_function),
        (_C.ScriptMethod, "__call__", _opaque(_C.ScriptMethod.__call__, lambda _: "TorchScript")),
        (Tensor, "__new__", staticmethod(_subclassing(Tensor.__new__, cls_first=True))),
        (Tensor, "as_subclass", _subclassing(Tensor.as_subclass, cls_first=False)),
        (
            Tensor,
            "_make_subclass",
            staticmethod(_opaque(Tensor._make_subclass, lambda _: "_make_subclass")),
        ),
        (torch.jit, "trace", _opaque(switch.without(torch.jit.trace), lambda _: "torch.jit.trace")),
        (adam_module, "adam", functools.partial(adam.step, adam_module.adam)),
    ]
    with contextlib.ExitStack() as stack:

        def compile(*args: Any, **kwargs: Any) -> Any:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            return _compile(*args, **kwargs)

        # Dynamo would trace our own code. Importing it takes seconds, so wait until it is used.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            replacements.append((torch, "compile", compile))
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(register_optimizer_step_pre_hook(switch.before_step))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: switch.set(True)))
        stack.callback(adam.groups.clear)
        stack.callback(switch.remove)
        switch.set(True)
        yield
