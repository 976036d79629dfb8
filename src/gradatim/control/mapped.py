"""A loop over a few numbers under `vmap`, kept as the loop of one example.

    mapped_loop(*args; examples) -> a first axis of examples on each result of loop(*args)

An argument has that axis too, or is shared. Each example has its own trip count, so native code
can run a few at a time in vector lanes. Any other backend takes them in lockstep.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from gradatim import primitives as p
from gradatim.autodiff.batching import batched
from gradatim.autodiff.transpose import Cotangent, transpose
from gradatim.control.base import Analysis, Flow, Structured
from gradatim.control.lockstep import in_lockstep
from gradatim.control.slots import entering, flatten, unflatten
from gradatim.control.update import UPDATE
from gradatim.ir import Node, TupleType, Type, array_type, pick, placeholder, tuple_type
from gradatim.ir.bodies import Body, bodies_in, with_nested
from gradatim.ir.graph import result_types
from gradatim.ir.sizes import symbolic

K = TypeVar("K")

#: A longer array is better off in vectors than in a register for each entry. The LU factors of a
#: 6 × 6 matrix just fit.
MOST_ENTRIES = 42
_LOOKUPS = (p.gather, p.search_left, p.search_right, p.reshape, UPDATE)


def tables_of(body: Body, fixed: slice) -> set[Node]:
    """Return the nodes that stay in memory: `fixed` or updated inputs that are only looked up."""
    updates = [y for y in body.outputs if y.op is UPDATE]
    read = set(body.outputs) - set(updates)
    for node in body.nodes:
        read.update(() if bodies_in(node.params) else node.args[node.op in _LOOKUPS :])
        for inner in bodies_in(node.params):
            tables = tables_of(inner, _fixed(node))
            pairs = zip(inner.inputs, node.args, strict=False)
            read.update(arg for x, arg in pairs if x not in tables)
    roots = {*body.inputs[fixed], *[y.args[0] for y in updates]} - set(map(_root, read))
    return {x for x in (*body.inputs, *body.nodes) if _root(x) in roots}


def _root(node: Node) -> Node:
    while node.op in (p.reshape, UPDATE):
        node = node.args[0]
    return node


def _fixed(node: Node) -> slice:
    """Return which arguments its bodies take as they are. The first of a switch chooses."""
    return slice(node.params["consts"]) if "consts" in node.params else slice(1, None)


def is_small(loop: Node) -> bool:
    """Whether a step has small arrays alone, apart from tables, which may have any size."""
    for node in with_nested([loop]):
        for body in bodies_in(node.params):
            tables = tables_of(body, _fixed(node))
            for x in (*body.inputs, *body.nodes):
                if symbolic((x.shape, *x.params.values())):
                    return False
                # A broadcast takes no registers of its own.
                most = MOST_ENTRIES ** (2 if x.op is p.broadcast else 1)
                if not (x in tables or isinstance(x.type, TupleType) or 0 < x.type.size <= most):
                    return False
    return True


def _stacked(type: Type, count: int) -> Type:
    return array_type((count, *type.shape), type.dtype)


def _for_one(params: Mapping[str, Any]) -> tuple[list[Type], dict[str, Any]]:
    """Return the types of the arguments, and the params, of one example's loop."""
    types = [x.type for x in params["body"].inputs]
    last = params["consts"] + len(params["reverse"])
    types[last:] = [_stacked(type, params["length"] or 0) for type in types[last:]]
    return types, {key: value for key, value in params.items() if key != "examples"}


class MappedLoop(Structured):
    """Each rule is that of `single`, batched again."""

    expands = True

    def __init__(self, single: Structured) -> None:
        super().__init__("mapped_loop")
        self._single = single

    def result_type(
        self,
        *types: Type,
        body: Body,
        consts: int,
        reverse: tuple[bool, ...],
        length: int | None,
        conditional: bool,
        sizes: tuple[int, ...],
        examples: int,
    ) -> Type:
        params = {"body": body, "consts": consts, "reverse": reverse, "length": length}
        own, params = _for_one(params | {"conditional": conditional, "sizes": sizes})
        result = self._single.result_type(*own, **params)
        assert isinstance(result, TupleType)
        fits = [x in (one, _stacked(one, examples)) for x, one in zip(types, own, strict=False)]
        if len(types) != len(own) or not all(fits):
            raise TypeError(f"{self.name}: expected examples of {own}, got {list(types)}.")
        return tuple_type(_stacked(part, examples) for part in result.parts)

    def _example(self, node: Node) -> tuple[Node, dict[Node, Node]]:
        """Return the loop of one example, and the argument for each of its placeholders."""
        types, params = _for_one(node.params)
        inputs = list(map(placeholder, types))
        return self._single(*inputs, **params), dict(zip(inputs, node.args, strict=True))

    def in_lockstep(self, node: Node, args: Sequence[Node]) -> Node:
        """Return the same results from a plain loop."""
        call = in_lockstep(self._example(node)[0], args, node.params["examples"])
        types = enumerate(result_types(node))
        return p.pack([p.broadcast(pick(call, i), shape=type.shape) for i, type in types])

    def keeping(self, node: Node, args: Sequence[Node], indices: Sequence[int]) -> Node:
        return self._single.keeping(node, args, indices)

    def _flows(
        self, node: Node, given: list[Flow[Any]], analysis: Analysis[Any]
    ) -> list[Flow[Any]]:
        types, _ = _for_one(node.params)

        def moved(position: int, labels: p.Labels) -> p.Labels:
            shared = node.args[position].type is types[position]
            return (*[0] * (not shared), *[None if axis is None else axis + 1 for axis in labels])

        return [
            {i: None if labels is None else moved(i, labels) for i, labels in flow.items()}
            for flow in self._single._flows(node, given, analysis)
        ]

    def push(self, node: Node, given: p.Jets, rule: p.JetRule) -> p.Jets:
        call, known = self._example(node)
        seeds = {
            key: entering(known, value, stacked=value[0].type is not call.args[key[0]].type)
            for key, value in given.items()
        }
        return _for_all(self._single.push(call, seeds, rule), known, node.params["examples"])

    def transposes(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> Mapping[int, Cotangent]:
        call, known = self._example(node)
        pairs = enumerate(zip(node.args, call.args, strict=True))
        shared = {i: one for i, (arg, one) in pairs if linear[i] and arg.type is one.type}
        if any(i < node.params["consts"] and x.type.size > MOST_ENTRIES for i, x in shared.items()):
            return self._transposed_in_lockstep(node, cotangents, linear)
        seeds = {i: entering(known, value, stacked=True) for i, value in cotangents.items()}
        own = {i: Cotangent(*c) for i, c in self._single.transposes(call, seeds, linear).items()}
        found = _for_all({i: c[:2] for i, c in own.items()}, known, node.params["examples"])
        results = {i: Cotangent(*value, own[i].padded) for i, value in found.items()}
        for i in results.keys() & shared.keys():
            spread = p.broadcast(shared[i], shape=results[i].value.shape)
            (total,) = transpose([spread], [results[i]], [shared[i]])
            assert total
            results[i] = total
        return results

    def _transposed_in_lockstep(
        self, node: Node, cotangents: Mapping[int, p.Masked], linear: Sequence[bool]
    ) -> dict[int, Cotangent]:
        """Add up the gradient of a table at each step, or each example would carry a whole one."""
        args = [placeholder(x.type) if is_ else x for x, is_ in zip(node.args, linear, strict=True)]
        call, positions = self.in_lockstep(node, args), [i for i, is_ in enumerate(linear) if is_]
        found = transpose(
            [pick(call, i) for i in cotangents],
            [Cotangent(*value) for value in cotangents.values()],
            [args[i] for i in positions],
        )
        return {i: c for i, c in zip(positions, found, strict=True) if c}

    def batch(self, node: Node, args: Sequence[Node], size: int) -> Node:
        inner = node.params["examples"]

        def merged(new: Node, old: Node, one: Type) -> Node:
            if new.type is one:
                return new
            lead = (1 if new.type is old.type else size, 1 if old.type is one else inner)
            grid = p.reshape(new, shape=(*lead, *one.shape))
            grid = p.broadcast(grid, shape=(size, inner, *one.shape))
            return p.reshape(grid, shape=(size * inner, *one.shape))

        operands = map(merged, args, node.args, _for_one(node.params)[0])
        results = p.results(self(*operands, **{**node.params, "examples": size * inner}))
        return p.pack([p.reshape(y, shape=(size, inner, *y.shape[1:])) for y in results])


def _for_all(found: Mapping[K, p.Masked], known: dict[Node, Node], size: int) -> dict[K, p.Masked]:
    """Return the derivatives that were `found` for one example, for all of them."""
    results = {}
    for key, masked in found.items():
        value, *mask = batched(flatten(masked), known, size)
        results[key] = unflatten([p.broadcast(value, shape=(size, *masked[0].shape)), *mask])
    return results
