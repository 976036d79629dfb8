"""What is known of a call from its signature. PyTorch is the authority: it runs once, on zeros."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

from gradatim.torch.functions import TABLE
from gradatim.torch.graph import Node, Structure, Type, filled, parts_of, pattern_of, type_of
from gradatim.torch.lazy import tensors_in
from gradatim.torch.snapshots import DTYPES
from gradatim.torch.translation import check

_C = torch._C
_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks


class Fallback(Exception):
    """This must run on PyTorch. The message says why, and has none if PyTorch will raise."""


def unusual_context() -> str | None:
    """Return the setting of PyTorch's that changes what calls mean now, if there is one."""
    if _C._is_any_autocast_enabled():
        return "autocast"
    if _C._are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    if _saved_tensor_hooks(True):
        return "checkpointing or hooks on saved tensors"
    if torch.is_anomaly_enabled():
        return "anomaly detection"
    if torch.is_inference_mode_enabled():
        return "inference mode"
    if _C._len_torch_dispatch_stack() or _C._is_tracing():
        return "a tracer or a dispatch mode"
    return None


@contextlib.contextmanager
def usual_context() -> Iterator[None]:
    """Run the block under the settings that held when the nodes were recorded."""
    with contextlib.ExitStack() as stack:
        if unusual_context():
            stack.enter_context(temporarily_clear_interpreter_stack())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(_C._DisableAutocast())
            stack.enter_context(_C._DisableTorchDispatch())
            while hooks := _saved_tensor_hooks(True):
                _C._autograd._pop_saved_tensors_default_hooks()
                stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


class ResultFacts(NamedTuple):
    type: Type
    #: The operand whose memory it shares, and whether it is that very tensor.
    alias: int | None
    same: bool
    #: Whether autograd saves it.
    saved: bool
    #: The name of its `grad_fn`.
    history: str


class TorchCall:
    """A function of the table, with its constants and the types of its operands."""

    def __init__(
        self, function: Any, grad: bool, template: Any, names: tuple[str, ...], writes: bool
    ) -> None:
        self.function, self.grad, self.template, self.names = function, grad, template, names
        self.writes = writes
        self.entry = TABLE[function]
        self.pattern = (function, grad, pattern_of(template), names, writes)
        parts = list(parts_of(template))
        self.types = [part for part in parts if type(part) is Type]
        self.sizes = [abs(part) for part in parts if type(part) is int and abs(part) > 1]
        self.fallback: Fallback | None = None
        try:
            self._probe()
        except Fallback as fallback:
            self.fallback = fallback.with_traceback(None)

    def arguments(self, operands: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, Any]:
        values = filled(self.template, iter(operands), iter(sizes))
        count = len(values) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:], strict=True))

    def run(self, operands: Sequence[Any]) -> Any:
        """Call PyTorch. A write goes to a copy, which is returned."""
        with torch.set_grad_enabled(self.grad):
            if self.writes:
                operands = [torch.clone(operands[0]), *operands[1:]]
            args, kwargs = self.arguments(operands, self.sizes)
            result = self.function(*args, **kwargs)
        return operands[0] if self.writes else result

    def _probe(self) -> None:
        name = self.entry.name
        for type in self.types:
            if type.device and type.dtype not in DTYPES:
                raise Fallback(f"{name} is not supported for {type.dtype}")
        operands = [type.stand_in() for type in self.types]
        try:
            result = self.run(operands)
        except Exception:
            raise Fallback from None
        #: The class of the container of the results, if there are several.
        self.container = None if isinstance(result, torch.Tensor) else result.__class__
        results = tensors_in(result)
        if not results or results[0].dtype not in (torch.float32, torch.float64, torch.bool):
            raise Fallback(f"{name} is supported only where it gives float32, float64 or bool")
        device = results[0].device
        movable = [t for t in self.types if t.requires_grad or t is self.types[0]]
        if device.type == "meta" or any(t.device not in (None, device) for t in movable):
            raise Fallback(f"{name} takes a tensor from one device to another")
        #: The dtype that the operands are converted to.
        self.dtype = results[0].dtype
        if self.entry.compares:
            self.dtype = torch.result_type(*operands[:2])
        owners = [_memory(x) if isinstance(x, torch.Tensor) else None for x in operands]
        saved, self.frees = _saved_behind(results)
        #: The operands that autograd saves.
        self.saves = [place for place, owner in enumerate(owners) if owner in saved]
        self.results = [
            ResultFacts(
                type_of(x),
                owners.index(_memory(x)) if _memory(x) in owners else None,
                any(x is operand for operand in operands),
                _memory(x) in saved,
                x.grad_fn.__class__.__name__,
            )
            for x in results
        ]
        if not self.grad and any(result.type.requires_grad for result in self.results):
            raise Fallback(f"{name} makes a view under no_grad")
        if reason := check(self):
            raise Fallback(reason)


call_for = functools.lru_cache(maxsize=2**14)(TorchCall)


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def steps_behind(steps: Sequence[Any]) -> set[Any]:
    """Return these steps of PyTorch's autograd, and all that they lead to."""
    found = set(pending := [step for step in steps if step])
    while pending:
        new = {step for step, _ in pending.pop().next_functions if step} - found
        found |= new
        pending += new
    return found


def _saved_behind(results: Sequence[Any]) -> tuple[set[int], bool]:
    """Return the memory that the history saves, and whether a second pass through it raises."""
    saved: set[int] = set()
    frees = False
    for step in steps_behind([result.grad_fn for result in results]):
        frees |= step.name().endswith("CopySlices")
        for name in _saved_names(step.__class__):
            value = getattr(step, name)
            frees |= value is not None
            saved.update(map(_memory, tensors_in(value)))
    return saved, frees


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


class Gradient(NamedTuple):
    """A call of `autograd.grad`. Its operands are outputs, then as many seeds, then inputs."""

    outputs: int
    inputs: int
    create_graph: bool = True

    @property
    def sizes(self) -> Sequence[int]:
        return ()

    @property
    def pattern(self) -> Gradient:
        return self

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        n = self.outputs
        return operands[:n], operands[n : 2 * n], operands[2 * n :]

    def run(self, operands: Sequence[Any]) -> Any:
        outputs, seeds, inputs = self.split(operands)
        return torch.autograd.grad(
            outputs, inputs, seeds, True, self.create_graph, allow_unused=True
        )


def run_node(node: Node, operands: Sequence[Any]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The call has warned when it was recorded.
        return node.call.run(operands)


class GradientFacts(NamedTuple):
    #: For each input, whether its gradient needs a gradient, or `None` if it has none.
    requires_grad: Sequence[bool | None]
    #: The places of the nodes whose saved tensors the pass reads.
    reads: Sequence[int]


@functools.lru_cache(maxsize=1024)
def _facts_for(*pattern: Any) -> list[GradientFacts]:
    return []


def gradient_facts(call: Gradient, args: Sequence[Node], structure: Structure) -> GradientFacts:
    """Return what PyTorch does in this pass, which is run once for all sizes."""
    known = _facts_for(call, structure.pattern(), *[structure.places[arg] for arg in args])
    if not known:
        reads: list[int] = []
        try:
            values = structure.evaluate(lambda node: node.type.stand_in(), run_node)
            for node, value in values.items():
                maker = node.args[0].call if type(node.call) is int else node.call
                if getattr(value, "grad_fn", None) and getattr(maker, "frees", True):
                    place = structure.places[node]
                    value.grad_fn.register_prehook(lambda _, place=place: reads.append(place))
            gradients = call.run([values[arg] for arg in args])
        except RuntimeError:
            raise Fallback from None
        needs = [None if gradient is None else gradient.requires_grad for gradient in gradients]
        known.append(GradientFacts(needs, reads))
    return known[0]
