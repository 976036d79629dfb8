"""How each primitive becomes native code. One that isn't in `LOWERINGS` runs on NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import INSTRUCTIONS, Instruction
from gradatim.compiler.codegen.kernels.registers import fits_registers
from gradatim.compiler.codegen.kernels.stacks import TAPE_BYTES
from gradatim.compiler.rewrite import expansions, matrices
from gradatim.compiler.rewrite.constants import counting, size_as_number
from gradatim.compiler.views import VIEWS
from gradatim.control.base import Structured
from gradatim.control.failures import FAIL_IF
from gradatim.control.loops import LOOP, LOOPS
from gradatim.control.mapped import is_small
from gradatim.control.passes import has_several_sweeps
from gradatim.control.structure import Loop
from gradatim.control.switches import SWITCH
from gradatim.ir import Node, Op, TupleType, rebuild
from gradatim.ir.bodies import bodies_in, with_nested
from gradatim.ir.graph import PICK, result_types

#: Gives the reason why a node can't be lowered, if there is one.
Limit: TypeAlias = Callable[[Node], str | None]

_DTYPES = {np.dtype(name) for name in ("float32", "float64", "int32", "int64", "bool")}
# A native sort compares every pair.
_LONGEST_SORTED = 64
# A native running sum goes over its entries once for each doubling of their number.
_LONGEST_RUNNING_SUM = 256
_LEAST_FOR_BLAS = 48
_TALL = 4
# With larger states than this allows, a step is long enough to be run from Python.
_FEWEST_TAPED = 128
#: A longer batch of weights is not worth a call for each matrix.
MOST_MATRICES = 256


class Addressing(NamedTuple):
    """A view, which has no kernel."""


class Join(NamedTuple):
    """A copy of each argument into its part of the result."""


class Combiner(NamedTuple):
    """A reduction or a contraction, which takes in one more term with the elementwise `op`."""

    op: Op
    limit: Limit | None = None


class Lookup(NamedTuple):
    """Reads or writes at places that are only known when it runs."""

    #: What the result is filled with first, if only some of it is written.
    start: float | None = None

    @staticmethod
    def limit(node: Node) -> str | None:
        return "its axis is empty" if 0 in (node.type.size, node.args[0].type.size) else None


class Nested(NamedTuple):
    """Its bodies are scheduled in turn, and one kernel call runs them."""


class Expansion(NamedTuple):
    """Replaced by `expand(*args, **params)`, in routines and primitives of other kinds."""

    expand: Callable[..., Node]
    limit: Limit | None = None


def _large_batch(node: Node) -> str | None:
    left, right = (
        {label: size for label, size in zip(labels, arg.shape, strict=True) if size > 1}
        for labels, arg in zip(p.contract.labels(node), node.args, strict=True)
    )
    batch = [n for label, n in left.items() if label in right and label is not None and label >= 0]
    if not batch:
        return None
    summed = math.prod(size for label, size in left.items() if label is not None and label < 0)
    own = [math.prod(a[i] for i in a.keys() - b.keys()) for a, b in ((left, right), (right, left))]
    if any(size < _LEAST_FOR_BLAS for size in (summed, *own)):
        return None
    _, middle, most = sorted([summed, *own])
    # Many rows through a few matrices, as in an ensemble, are what tiles are for.
    tall = most >= _TALL * middle and math.prod(batch) <= MOST_MATRICES
    return None if tall else "BLAS is quicker for a batch of large matrices"


def _long_sort(node: Node) -> str | None:
    long = node.shape[-1] > _LONGEST_SORTED
    return f"native code sorts at most {_LONGEST_SORTED} entries" if long else None


def _long_running_sum(node: Node) -> str | None:
    long = node.shape[node.params["axis"]] > _LONGEST_RUNNING_SUM
    return f"native running sums have at most {_LONGEST_RUNNING_SUM} entries" if long else None


Lowering: TypeAlias = Instruction | Addressing | Join | Combiner | Lookup | Nested | Expansion

LOWERINGS: dict[Op, Lowering] = {
    **INSTRUCTIONS,
    **dict.fromkeys(VIEWS, Addressing()),
    p.concat: Join(),
    p.pad: Join(),
    p.reduce_sum: Combiner(p.add),
    p.reduce_max: Combiner(p.maximum),
    p.reduce_min: Combiner(p.minimum),
    p.contract: Combiner(p.add, _large_batch),
    p.gather: Lookup(),
    p.scatter_add: Lookup(start=0),
    p.scatter_max: Lookup(start=-math.inf),
    p.last_write: Lookup(start=-1),
    p.search_left: Lookup(),
    p.search_right: Lookup(),
    **dict.fromkeys(LOOPS, Nested()),
    SWITCH: Nested(),
    p.size: Expansion(size_as_number),
    p.hyp0f1_at_zero: Expansion(lambda z, order: p.full(z.type, 1)),
    p.iota: Expansion(lambda like: counting(like.shape)),
    p.position: Expansion(expansions.from_the_front),
    FAIL_IF: Expansion(lambda failed, *numbers, message: failed),
    p.is_max: Expansion(expansions.largest),
    p.is_min: Expansion(expansions.smallest),
    p.argsort: Expansion(expansions.order, _long_sort),
    p.cumulative_sum: Expansion(expansions.running_sum, _long_running_sum),
    p.solve: Expansion(matrices.solve, matrices.beyond_elimination),
    p.det: Expansion(matrices.det, matrices.beyond_elimination),
    p.adjugate: Expansion(matrices.adjugate, matrices.beyond_cofactors),
    p.slogdet: Expansion(matrices.slogdet, matrices.beyond_elimination),
    p.cholesky: Expansion(matrices.cholesky, matrices.beyond_elimination),
    p.eigvalsh: Expansion(matrices.eigvalsh, matrices.beyond_rotations),
    p.eigvecsh: Expansion(matrices.eigvecsh, matrices.beyond_rotations),
    p.svdvals: Expansion(matrices.svdvals, matrices.beyond_rotations),
    p.svdvecs: Expansion(matrices.svdvecs, matrices.beyond_rotations),
}

COMBINERS = {op: kind for op, kind in LOWERINGS.items() if isinstance(kind, Combiner)}
LOOKUPS = {op: kind for op, kind in LOWERINGS.items() if isinstance(kind, Lookup)}
JOINS = {op for op, kind in LOWERINGS.items() if isinstance(kind, Join)}
CONTROL_FLOW = {op for op, kind in LOWERINGS.items() if isinstance(kind, Nested)}


def expand(outputs: Sequence[Node]) -> list[Node]:
    """Replace each primitive whose lowering is an `Expansion`, in bodies too."""

    def replace(node: Node, args: list[Node]) -> Node | None:
        if isinstance(node.op, Structured):
            return node.op.mapped(node, args, lambda body: expand(body.outputs))
        lowering = LOWERINGS.get(node.op)
        return lowering.expand(*args, **node.params) if isinstance(lowering, Expansion) else None

    return rebuild(outputs, replace)


def runs_in_registers(loop: Node) -> bool:
    """Whether a loop will become one function, with its carries in registers."""
    if not is_small(loop) or _in_bodies(loop):
        return False
    assert isinstance(loop.op, Structured)
    return fits_registers(loop.op.mapped(loop, loop.args, lambda body: expand(body.outputs)))


def tape_capacity(loop: Node) -> int:
    """Return for how many steps of a `while_loop` a tape holds the states. Others have none."""
    if not loop.params["conditional"] or loop.params["length"] == 0:
        return 0
    parts = Loop.of(loop)
    if not parts.counts_first():
        return 0
    return TAPE_BYTES // max(1, sum(x.type.nbytes for x in parts.states_read(parts.sweeps())))


def _in_bodies(node: Node) -> str | None:
    bodies = bodies_in(node.params)
    for type in (*[arg.type for arg in node.args], *result_types(node)):
        if 0 in type.shape:
            return "it has an empty array"
    for inner in with_nested([x for body in bodies for x in (*body.inputs, *body.nodes)]):
        if inner.dtype not in _DTYPES and not isinstance(inner.type, TupleType):
            return f"there is no native code for {inner.dtype}"
    for inner in (inner for body in bodies for inner in body.nodes):
        if why := obstacle(inner):
            return f"of {inner.op.name} in its body: {why}"
    return None


def obstacle(node: Node) -> str | None:
    """Return why `node` can't run natively, or `None` if it can."""
    if node.op is PICK:
        # It goes wherever its call does.
        return None
    if node.op in CONTROL_FLOW:
        # A loop is still mapped only if it runs in registers.
        if node.op is LOOP and has_several_sweeps(node) and tape_capacity(node) < _FEWEST_TAPED:
            return None if runs_in_registers(node) else "its states are kept in checkpoints"
        return _in_bodies(node)
    if isinstance(node.type, TupleType) and node.op not in LOWERINGS:
        return "it has no native code"
    for value in (*result_types(node), *[arg.type for arg in node.args]):
        if value.dtype not in _DTYPES:
            return f"there is no native code for {value.dtype}"
    lowering = LOWERINGS.get(node.op)
    if lowering is None:
        return "it has no native code" if node.args else None
    if isinstance(lowering, Instruction) and node.args[0].dtype.kind not in lowering.kinds:
        return f"it has no native code for {node.args[0].dtype}"
    limit: Limit | None = getattr(lowering, "limit", None)
    return limit(node) if limit else None
