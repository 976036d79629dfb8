"""`autograd.grad` and `backward` on a recorded graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gradatim.torch.calls import (
    Fallback,
    Gradient,
    GradientFacts,
    gradient_facts,
    steps_behind,
    unusual_context,
)
from gradatim.torch.graph import Node, Structure, Type, dense_type
from gradatim.torch.lazy import (
    Lazy,
    Spent,
    alive,
    lazy_tensor,
    spent_leaves,
    tensors_in,
    undisguised,
)
from gradatim.torch.programs import Task, computed, in_layout
from gradatim.torch.reads import by_products, settle
from gradatim.torch.recording import constant_like, node_for
from gradatim.torch.runs import current
from gradatim.torch.snapshots import last_step
from gradatim.torch.sources import StepStart, foreign, has_hooks

_WRITTEN = "a tensor was written to between its use and the backward pass"


def _listed(value: Any) -> list[Any]:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if not all(item is None or isinstance(item, torch.Tensor) for item in items):
        raise Fallback("only tensors and lists of them can be differentiated")
    return items


def _outputs_and_seeds(outputs: Any, seeds: Any) -> list[Node]:
    if context := unusual_context():
        raise Fallback(f"{context} is not supported")
    nodes = list(map(_output, _listed(outputs)))
    seeds = [None] * len(nodes) if seeds is None else _listed(seeds)
    if not nodes or len(seeds) != len(nodes):
        raise Fallback
    return nodes + [_seed(seed, y.type) for y, seed in zip(nodes, seeds, strict=True)]


def _output(y: Any) -> Node:
    if y is None or not y.requires_grad or (type(y) is not Lazy and spent_leaves(y) is not None):
        raise Fallback
    if type(y) is not Lazy:
        raise Fallback("PyTorch has computed what is differentiated")
    return y.node


def _seed(seed: Any, output: Type) -> Node:
    if output.size != 1 if seed is None else seed.shape != output.shape:
        raise Fallback
    if seed is not None:
        node = node_for(seed)
        (node.base or node).saved = True
        # Taylor mode can merge derivatives only if it sees that their seeds are ones.
        known = type(node.call) is Type and not node.type.requires_grad
        if not known or not (node.snapshot.content() == 1).all():  # type: ignore[union-attr]
            return node
    return constant_like(torch.ones, output).node  # type: ignore[no-any-return]


def _steps_before(tensor: Any) -> set[Any]:
    return steps_behind([step for step, _ in getattr(last_step(tensor), "next_functions", ())])


def _inputs(inputs: Any, args: Sequence[Node]) -> list[Node]:
    xs = _listed(inputs)
    if not xs or any(x is None or not x.requires_grad for x in xs):
        raise Fallback
    real = [x for x in xs if type(x) is not Lazy]
    if any(spent_leaves(x) is not None for x in real):
        raise Fallback("the graph of an input of the gradient has been freed")
    if any(map(has_hooks, real)):
        raise Fallback("an input of the gradient has hooks")
    if foreign and real:
        ends = {torch.autograd.graph.get_gradient_edge(x).node for x in real}
        hiding = {node for node in foreign if not ends.isdisjoint(_steps_before(node.value))}
        if hiding and not hiding.isdisjoint(Structure(args).inputs):
            if any(node.spent is not None for node in hiding):
                raise Fallback
            raise Fallback("PyTorch has computed part of the path to an input of the gradient")
    return [x.node if type(x) is Lazy else node_for(x) for x in xs]


@functools.lru_cache(maxsize=4096)
def _known_facts(*key: Any) -> list[GradientFacts]:
    return []


def _checked_facts(call: Gradient, args: list[Node], structure: Structure) -> GradientFacts:
    """Return what the pass does, unless it would read something that was freed or changed."""
    nodes, places = structure.nodes, structure.places
    known = _known_facts(call, structure.key, *[places[arg] for arg in args])
    if not known:
        known.append(gradient_facts(call, args, structure))
    for place in known[0].reads:
        if nodes[place].spent is not None:
            raise Fallback
    for node in nodes:
        if node.snapshot and node.snapshot.changed():
            raise Fallback(_WRITTEN)
    return known[0]


def _floor(node: Node) -> int:
    return node.serial if node.floor is None else node.floor


def _record(args: list[Node], call: Gradient, allow_unused: bool) -> list[Any]:
    inputs = call.split(args)[2]
    # What is older than the inputs can't depend on them, unless an inner gradient needs it.
    floor, lowest = 0, min(map(_floor, inputs))
    structure = None
    while structure is None or lowest < floor:
        floor = lowest
        structure = Structure(args, lambda n, floor=floor: n.serial < floor and n.type is not None)  # type: ignore[misc]
        lowest = min([_floor(n) for n in structure.nodes if type(n.call) is Gradient] + [floor])
    for node in structure.inputs:
        if node.base and node.base.snapshot and node.base.snapshot.changed():
            raise Fallback(_WRITTEN)
    facts = _checked_facts(call, args, structure)
    if not allow_unused and None in facts.requires_grad:
        raise Fallback
    results: list[Any] = []
    bundle = Node(call, args, None)
    bundle.floor = floor
    for index, (x, needs) in enumerate(zip(inputs, facts.requires_grad, strict=True)):
        if needs is None:
            results.append(None)
            continue
        node = Node(index, (bundle,), dense_type(x.type.shape, x.type.dtype, x.type.device, needs))
        node.saved = True
        results.append(lazy_tensor(node))
    bundle.aliases = [result.node.handle for result in results if result is not None]
    return results


def _run(args: list[Node], inputs: list[Node] | None, retain: bool, what: str, allow: bool) -> Any:
    """Return the inputs, which are the living leaves by default, and their gradients."""
    structure = Structure(args + (inputs or []))
    sources = [n for n in structure.inputs if n.type.requires_grad]
    leaves = {n: leaf for n in sources if (leaf := n.snapshot.tensor()) is not None}  # type: ignore[union-attr]
    if inputs is None:
        # With no leaf left, the pass must still free the graph.
        inputs = list(leaves) or sources
    call = Gradient(len(args) // 2, len(inputs), create_graph=False)
    facts = _checked_facts(call, args + inputs, structure)
    if not allow and None in facts.requires_grad:
        raise Fallback
    used = [x for x, needs in zip(inputs, facts.requires_grad, strict=True) if needs is not None]
    gradients = {}
    if used:
        outputs = by_products(structure)
        values = computed(
            Task(structure, outputs, call._replace(inputs=len(used)), args + used), what
        )
        for node, value in zip(outputs, values, strict=False):
            node.value = in_layout(value, node.type)
        gradients = dict(zip(used, values[len(outputs) :], strict=True))
    if not retain:
        spent = list(leaves.values())
        for place in facts.reads:
            structure.nodes[place].spent = spent
    end_step(True, structure.inputs)
    return [leaves.get(x) for x in inputs], [gradients.get(x) for x in inputs]


def end_step(compiled: bool, inputs: Sequence[Node] = ()) -> None:
    current().end_pass(compiled)
    # A result that outlives its step would keep the step's snapshots alive.
    if handles := alive():
        with undisguised(handles):
            for handle in handles:
                if type(handle) is Lazy and handle.node.serial < StepStart.serial:
                    settle(handle, any_size=True)
    StepStart.begin(inputs)


def check_stand_ins(outputs: Any, inputs: Any) -> None:
    """Raise if a pass on PyTorch could miss a path from one stand-in history to another."""
    ends = {last_step(x) for x in tensors_in(inputs) if spent_leaves(x) is not None}
    if ends:
        for step in steps_behind(list(map(last_step, tensors_in(outputs)))):
            # An input's own history may hide the path to another input.
            if hasattr(step, "spent_leaves") and ends - {step}:
                Spent.backward(None)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    retain = create_graph if retain_graph is None else retain_graph
    if is_grads_batched or not only_inputs or (create_graph and not retain):
        raise Fallback("is_grads_batched, and create_graph without retain_graph, are not supported")
    args = _outputs_and_seeds(outputs, grad_outputs)
    xs = _inputs(inputs, args)
    if create_graph:
        found = _record(args + xs, Gradient(len(args) // 2, len(xs)), allow_unused)
    else:
        found = _run(args, xs, retain, "autograd.grad", allow_unused)[1]
    if materialize_grads:
        for index, x in enumerate(xs):
            if found[index] is None:
                found[index] = x.type.stand_in().requires_grad_(create_graph)
    return tuple(found)


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    if create_graph:
        raise Fallback("backward with create_graph=True is not supported")
    args = _outputs_and_seeds(tensors, grad_tensors)
    xs = None if inputs is None or inputs == () else list(dict.fromkeys(_inputs(inputs, args)))
    if xs and not all(type(x.call) is Type and x.value is None for x in xs):
        raise Fallback("backward is given inputs that are not leaves")
    pairs = zip(*_run(args, xs, bool(retain_graph), "backward", True), strict=True)
    for_engine = []
    for leaf, gradient in pairs:
        if leaf is None or gradient is None:
            continue
        # An observer of the gradient, such as DistributedDataParallel, raises the use count.
        unwatched = leaf.is_leaf and leaf._use_count() == 1 and not has_hooks(leaf)
        if unwatched and leaf.grad is None and leaf.stride() == gradient.stride():
            leaf.grad = gradient
        else:
            for_engine.append((leaf, gradient))
    if for_engine:
        # PyTorch's engine adds them up, runs the hooks, and goes on through any history of its own.
        leaves, gradients = zip(*for_engine, strict=True)
        torch.autograd.Variable._execution_engine.run_backward(
            leaves, gradients, bool(retain_graph), False, (), True, True
        )
