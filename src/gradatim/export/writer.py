"""Append nodes to an ONNX graph, using only the dtypes that onnxruntime has kernels for."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from gradatim.backends.engine import Lacking
from gradatim.ir import DType, Node, Type
from gradatim.ir.sizes import Size, Symbol, symbolic, symbols

INDEX = np.dtype(np.int64)
# A model is one protobuf message, of less than 2 GiB. The rest is room for inputs and outputs.
_LARGEST_BYTES = 2**31 - 2**20
# At most this much frames a node, or names and shapes a constant.
_FRAME_BYTES = 100


def element_type(dtype: DType) -> int:
    if dtype.kind == "c":
        raise Lacking("complex numbers")
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Writer:
    """A value is known by its name. None of its own is among the `reserved` ones."""

    def __init__(self, inputs: Mapping[str, Node], reserved: Iterable[str]) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        taken = {*inputs, *reserved}
        self._names = (name for i in itertools.count() if (name := f"v{i}") not in taken)
        self._sources = {s: name for name, node in inputs.items() for s in symbols(node.shape)}
        self._known: dict[Any, str] = {}
        self._bytes = 0
        self._numbers = itertools.count()

    def _reserve(self, count: int) -> None:
        self._bytes += count + _FRAME_BYTES
        if self._bytes > _LARGEST_BYTES:
            raise ValueError(
                "to_onnx: the model would pass the 2 GiB that an ONNX file can hold. It stores the "
                "tensors and arrays that the function reaches, so pass the largest as arguments."
            )

    def append(
        self, op: str, args: Sequence[str], outputs: Sequence[str], note: str = "", **options: Any
    ) -> None:
        """Add a node. The `note` shows in the message if it fails."""
        # onnxruntime 1.20 names fused nodes after these, and refuses two of one name.
        node = helper.make_node(
            op, args, outputs, f"{op}_{next(self._numbers)} {note}".strip(), **options
        )
        self._reserve(node.ByteSize())
        self.nodes.append(node)

    def __call__(self, op: str, *args: str, result: int = 0, **attributes: Any) -> str:
        """Apply an operator, and return its result of the index `result`, which is its last."""
        key = (op, args, result, repr(attributes))
        if key not in self._known:
            outputs = [next(self._names) for _ in range(result + 1)]
            self.append(op, args, outputs, **attributes)
            self._known[key] = outputs[result]
        return self._known[key]

    def several(
        self, op: str, args: Sequence[str], count: int, note: str = "", **attributes: Any
    ) -> list[str]:
        """Apply an operator, and return `count` results."""
        outputs = [next(self._names) for _ in range(count)]
        self.append(op, args, outputs, note, **attributes)
        return outputs

    def subgraph(
        self, takes: Sequence[Type], gives: Sequence[Type], write: Callable[..., Sequence[str]]
    ) -> Any:
        """Return the graph of what `write` appends, given a name for each input."""
        outer, inputs = (self.nodes, self._known), [next(self._names) for _ in takes]
        # It can read the values of the graph around it, but not the other way.
        self.nodes, self._known = [], dict(self._known)
        outputs = [self.several("Identity", [name], 1)[0] for name in write(*inputs)]
        nodes, (self.nodes, self._known) = self.nodes, outer
        declared = [
            [
                helper.make_tensor_value_info(
                    name, element_type(t.dtype), [None if symbolic(n) else n for n in t.shape]
                )
                for name, t in zip(names, types, strict=True)
            ]
            for names, types in ((inputs, takes), (outputs, gives))
        ]
        return helper.make_graph(nodes, next(self._names), *declared)

    def constant(self, value: Any, dtype: DType = INDEX) -> str:
        array = np.asarray(value, dtype)
        key = (element_type(dtype), array.shape, hashlib.sha256(array.ravel().data).digest())
        if key not in self._known:
            self._reserve(array.nbytes)
            self._known[key] = next(self._names)
            self.initializers.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def cast(self, value: str, source: DType, target: DType) -> str:
        return value if source == target else self("Cast", value, to=element_type(target))

    def sizes(self, sizes: Sequence[Any]) -> str:
        """Return a list of sizes, some of which may come from the shapes of the inputs."""
        if not symbolic(tuple(sizes)):
            return self.constant(sizes)
        return self("Concat", *map(self._listed, sizes), axis=0)

    def size(self, size: Any) -> str:
        """Return one size, with no axes."""
        return self("Squeeze", self._listed(size)) if symbolic(size) else self.constant(size)

    def _listed(self, size: Size | int) -> str:
        if not isinstance(size, Size):
            return self.constant([size])
        terms = [
            self._fold("Mul", [*map(self._symbol, monomial), self.constant([weight])])
            for monomial, weight in size.terms
        ]
        return self._fold("Add", terms)

    def _symbol(self, symbol: Symbol) -> str:
        return self("Shape", self._sources[symbol], start=0, end=1)

    def _fold(self, op: str, values: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self(op, a, b), values)

    def reshape(self, value: str, shape: Sequence[Any]) -> str:
        return self("Reshape", value, self.sizes(shape), allowzero=1)

    def expand(self, value: str, shape: Sequence[Any]) -> str:
        return self("Expand", value, self.sizes(shape))

    def full(self, shape: Sequence[Any], value: float, dtype: DType) -> str:
        return self.expand(self.constant(value, dtype), shape)

    def range(self, start: Any, count: Any, step: int = 1) -> str:
        return self("Range", *map(self.size, (start, start + count * step, step)))
