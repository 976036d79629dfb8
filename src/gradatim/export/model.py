"""From a recorded graph to an ONNX model."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import helper

from gradatim import primitives as p
from gradatim.autodiff.custom import without_markers
from gradatim.backends.engine import Lacking, lacks
from gradatim.backends.numpy import repeats_implicitly, to_python
from gradatim.control.passes import optimise
from gradatim.export.control import control_flow
from gradatim.export.formulas import FORMULAS
from gradatim.export.kernels import rule_for
from gradatim.export.recording import NamedGraph
from gradatim.export.requirements import checked, requirements
from gradatim.export.writer import Writer, element_type
from gradatim.ir import (
    CONSTANT,
    Graph,
    Node,
    TupleType,
    constant,
    consumers,
    decompose,
    placeholder,
    rebuild,
    toposort,
)
from gradatim.ir.graph import PICK
from gradatim.ir.sizes import symbolic
from gradatim.prim.counterparts import as_operators

_OPSET = 20
_IR_VERSION = 9
_REMEDY = "Compute that part outside the function, and pass its result as an argument."


def model_of(recorded: NamedGraph) -> Any:
    """Return the `ModelProto` of a graph."""
    writer = Writer(recorded.inputs, recorded.outputs)
    names = {node: name for name, node in recorded.inputs.items()}
    graph = optimise(Graph(tuple(names), tuple(recorded.outputs.values())))
    values, required = _write(writer, graph.outputs, names), requirements(recorded.written)
    for name, value in zip(recorded.outputs, values, strict=True):
        writer.append("Identity", [checked(writer, value, required)], [name])
    graph = helper.make_graph(
        writer.nodes,
        "gradatim",
        [_declared(*entry) for entry in recorded.inputs.items()],
        [_declared(*entry) for entry in recorded.outputs.items()],
        writer.initializers,
    )
    return helper.make_model(
        graph,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="gradatim",
        producer_version=sys.modules["gradatim"].__version__,
    )


def _write(writer: Writer, outputs: Sequence[Node], inputs: Mapping[Node, str]) -> list[str]:
    """Append the nodes that compute `outputs`, and return their names."""
    names: dict[Node, Any] = dict(inputs)
    outputs = _with_known_scalars(_in_kernels(outputs))
    nodes = toposort(outputs, set(names))
    readers = consumers(nodes)
    for node in nodes:
        args = [names[arg] for arg in node.args]
        try:
            if node.op is CONSTANT:
                names[node] = writer.constant(node.params["value"], node.dtype)
            elif node.op is PICK:
                names[node] = args[0][node.params["index"]]
            elif isinstance(node.op, p.ControlFlow):
                names[node] = control_flow(writer, _write, node, args)
            elif node not in outputs and repeats_implicitly(node, readers[node]):
                names[node] = args[0]
            else:
                rule = rule_for(node)
                assert rule is not None
                names[node] = rule(writer, node, *args, **node.params)
        except Lacking as missing:
            raise lacks("ONNX", {node: missing}, _REMEDY) from None
    return [names[node] for node in outputs]


def _declared(name: str, node: Node) -> Any:
    if node.dtype.kind == "c":
        raise NotImplementedError(f"ONNX lacks complex arithmetic, and {name} is {node.type}.")
    shape = [str(size) if symbolic(size) else size for size in node.shape]
    return helper.make_tensor_value_info(name, element_type(node.dtype), shape)


def _with_known_scalars(outputs: Sequence[Node]) -> list[Node]:
    """Compute the scalars that depend on no input, so that the rules see what onnxruntime will."""
    fixed: dict[Node, None] = {}
    for node in toposort(outputs):
        reads_fixed = node.args and all(arg in fixed for arg in node.args)
        if node.op is CONSTANT or (
            reads_fixed and not symbolic(node.shape) and not isinstance(node.type, TupleType)
        ):
            fixed[node] = None
    scalars = [node for node in fixed if node.args and node.type.size == 1]
    values = to_python(Graph((), tuple(scalars)))()
    return rebuild(outputs, known=dict(zip(scalars, map(constant, values), strict=True)))


def _in_kernels(outputs: Sequence[Node]) -> list[Node]:
    """Rewrite each primitive that has no rule, by its formula here or else by its spelling."""
    gaps: dict[Node, Lacking] = {}

    def rewrite(node: Node, args: list[Node]) -> Node | None:
        try:
            return _rewritten(node, args, ())
        except Lacking as missing:
            gaps[node] = missing
            return None

    rewritten = rebuild(outputs, rewrite)
    if gaps:
        raise lacks("ONNX", gaps, _REMEDY)
    return rewritten


def _rewritten(node: Node, args: Sequence[Node], under_way: tuple[Any, ...]) -> Node | None:
    if any(value.dtype.kind == "c" for value in (node, *args)) and args:
        raise Lacking("complex numbers")
    if not args or node.op is PICK or isinstance(node.op, p.ControlFlow) or rule_for(node):
        return None
    name = node.op.name.removesuffix("_p")
    task = (name, node.dtype, *node.params.items(), *[arg.ndim for arg in args])
    if task in under_way or (isinstance(node.type, TupleType) and node.op.name not in p.BY_NAME):
        raise Lacking(name)
    # On stand-ins, so that the walks below see the formula alone.
    inputs = [placeholder(arg.type) for arg in args]
    formula = without_markers(decompose(as_operators(node, inputs, FORMULAS.get(name))))
    known = dict(zip(inputs, args, strict=True))
    results = rebuild(formula, lambda n, new: _rewritten(n, new, (*under_way, task)), known)
    return p.pack(results) if isinstance(node.type, TupleType) else results[0]
