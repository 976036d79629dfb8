"""The graph of PyTorch calls that have been recorded and not run. Nodes never change meaning."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from gradatim.torch.snapshots import Snapshot

serials = itertools.count(1)


class Type:
    """All of a tensor but its values. `tensor_type` interns them, so they are cheap keys."""

    def __init__(
        self, shape: Any, stride: tuple[int, ...], dtype: Any, device: Any, requires_grad: bool
    ) -> None:
        self.shape, self.stride, self.dtype, self.device = shape, stride, dtype, device
        self.requires_grad = requires_grad
        self.size = math.prod(shape)
        self.sizes = [n for n in shape if n > 1]
        #: What is left without the sizes. It decides which gradients are `None`.
        self.pattern = (tuple(min(n, 2) for n in shape), dtype, device, requires_grad)
        #: A tensor without values, which lazy tensors of this type are copied from.
        self.blank: Any = None

    def empty(self) -> Any:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def stand_in(self) -> Any:
        """Return an argument of this type, to see what PyTorch does with one."""
        if self.device is None:
            return self.dtype(1)
        tensor = self.empty()
        tensor.untyped_storage().fill_(0)
        return tensor.requires_grad_(self.requires_grad)


tensor_type = functools.lru_cache(maxsize=2**14)(Type)
#: The types of Python numbers that are inputs.
NUMBERS = {kind: Type((), (), kind, None, False) for kind in (int, float)}


def type_of(tensor: Any) -> Type:
    return tensor_type(
        tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    )


def dense_type(shape: Any, dtype: Any, device: Any, requires_grad: bool) -> Type:
    return tensor_type(shape, _dense_strides(shape), dtype, device, requires_grad)


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: Any) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


class Node:
    """A value. Its `call` says which kind.

    A `Type` marks an input: a real tensor, or a Python number. A `Call` or a `Gradient` computes
    from `args`. If it has several results, the node has no type, and an int picks each.
    """

    #: Gives the lazy tensor that was made for this node, if it is alive.
    handle: Callable[[], Any] = staticmethod(lambda: None)
    #: For a view, the node that owns the memory.
    base: Node | None = None
    #: The views of this node's memory, or its picks, as references to their lazy tensors.
    aliases: Sequence[Callable[[], Any]] = ()
    #: A number, or the tensor once it is computed.
    value: Any = None
    #: Shows writes to memory that the user can reach: a real tensor, or a materialised value.
    snapshot: Snapshot | None = None
    #: Whether autograd would have saved this node's memory, so that a write must be noticed.
    saved = False
    #: Once a backward pass has freed what this node saved, the leaves of that pass.
    spent: Sequence[Any] | None = None
    #: No node with a lower serial depends on this one, or on the tensor that it stands for.
    floor: int | None = None

    def __init__(self, call: Any, args: Sequence[Node], type: Any) -> None:
        self.call = call
        self.args = args
        self.type: Type = type
        self.serial = next(serials)


class Structure:
    """What `roots` are computed from, as far as the nodes for which `stop` holds.

    Equal keys mean the same function of the inputs, in whatever order it was recorded.
    """

    def __init__(self, roots: Sequence[Node], stop: Callable[[Node], bool] | None = None) -> None:
        nodes = list(dict.fromkeys(roots))
        places = {node: place for place, node in enumerate(nodes)}
        key: list[Any] = [len(roots), *[places[root] for root in roots]]
        inputs = []
        for node in nodes:
            if type(node.call) is Type or (stop and stop(node)):
                inputs.append(node)
                key.append(node.type)
                continue
            key.append(node.call)
            for arg in node.args:
                place = places.get(arg)
                if place is None:
                    place = places[arg] = len(nodes)
                    nodes.append(arg)
                key.append(place)
        self.nodes, self.inputs, self.places, self.key = nodes, inputs, places, tuple(key)

    def pattern(self) -> tuple[Any, ...]:
        """Return the key without its sizes."""
        return tuple(part if type(part) is int else part.pattern for part in self.key)

    def sizes(self) -> list[int]:
        """Return what the pattern leaves out."""
        return [n for part in self.key if type(part) is not int for n in part.sizes]

    def evaluate(
        self, given: Callable[[Node], Any], apply: Callable[[Node, list[Any]], Any]
    ) -> dict[Node, Any]:
        """Return a value for each node, in the order of recording."""
        values: dict[Node, Any] = {}
        inputs = set(self.inputs)
        for node in sorted(self.nodes, key=attrgetter("serial")):
            if node in inputs:
                values[node] = given(node)
            elif type(node.call) is int:
                values[node] = values[node.args[0]][node.call]
            else:
                values[node] = apply(node, [values[arg] for arg in node.args])
        return values


def filled(template: Iterable[Any], operands: Iterator[Any], sizes: Iterator[Any]) -> list[Any]:
    """Return the arguments that `template` encodes, with an operand in place of each `Type`.

    A tuple holds a class, and then the items of a container or the constant itself. A bare int
    other than 0, 1 and -1 may be a size, and takes its magnitude from `sizes`.
    """
    values = []
    for part in template:
        if type(part) is Type:
            part = next(operands)
        elif type(part) is int and abs(part) > 1:
            part = next(sizes) if part > 0 else -next(sizes)
        elif type(part) is tuple:
            kind, *items = part
            if kind is slice:
                part = slice(*filled(items, operands, sizes))
            else:
                part = kind(filled(items, operands, sizes)) if kind in (list, tuple) else items[0]
        values.append(part)
    return values


def pattern_of(part: Any) -> Any:
    """Return a template without its sizes, or the ints that may be sizes."""
    if type(part) is tuple:
        return part if _is_constant(part) else tuple(map(pattern_of, part))
    if type(part) is int:
        return max(-2, min(part, 2))
    return part.pattern if type(part) is Type else part


def parts_of(template: Iterable[Any]) -> Iterator[Any]:
    """Yield the parts of a template, from within its containers, in the order of `filled`."""
    for part in template:
        if type(part) is tuple and not _is_constant(part):
            yield from parts_of(part)
        else:
            yield part


def _is_constant(part: tuple[Any, ...]) -> bool:
    return bool(part) and part[0] in (bool, int, float)
