"""Types, immutable nodes and graphs: the one representation that every layer shares."""

from gradatim.ir.graph import (
    Function,
    Graph,
    consumers,
    decompose,
    dependents,
    pick,
    rebuild,
    toposort,
)
from gradatim.ir.node import CONSTANT, INPUT, Node, Op, constant, intern, placeholder
from gradatim.ir.program import Program, check, graph_of
from gradatim.ir.types import BOOL, Array, DType, Shape, TupleType, Type, array_type, tuple_type

__all__ = [
    "BOOL",
    "CONSTANT",
    "INPUT",
    "Array",
    "DType",
    "Function",
    "Graph",
    "Node",
    "Op",
    "Program",
    "Shape",
    "TupleType",
    "Type",
    "array_type",
    "check",
    "constant",
    "consumers",
    "decompose",
    "dependents",
    "graph_of",
    "intern",
    "pick",
    "placeholder",
    "rebuild",
    "toposort",
    "tuple_type",
]
