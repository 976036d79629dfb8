"""The values of lazy tensors, computed when Python asks for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradatim.torch.calls import Fallback, Gradient, run_node, usual_context
from gradatim.torch.graph import Node, Structure, Type, type_of
from gradatim.torch.lazy import Lazy, alive, handles, make_real, undisguised, with_spent_history
from gradatim.torch.programs import NotFinite, Task, computed, in_layout
from gradatim.torch.runs import current
from gradatim.torch.snapshots import Snapshot

#: A result of this many entries is computed along with others, in case it is read later.
_SMALL = 64
_LONG = 200


def _result_of(node: Node) -> Any:
    """Return the `ResultFacts` for a computed node, unless it is a gradient."""
    call, index = (node.args[0].call, node.call) if type(node.call) is int else (node.call, 0)
    return None if type(call) is Gradient else call.results[index]


def by_products(structure: Structure) -> list[Node]:
    """Return the nodes that the user still holds and will probably read, such as the losses."""
    wanted = []
    for node in structure.nodes:
        if node.handle() is not None or node.aliases:
            type_ = node.type
            if not type_ or not node.args or node.base or node.value is not None:
                continue
            held = any(holder() is not None for holder in (node.handle, *node.aliases))
            if held and (type_.size <= _SMALL or not type_.requires_grad):
                wanted.append(node)
    return wanted


def _compute(node: Node) -> None:
    if len(handles) > 4096:
        alive()
    structure = Structure([node])
    if len(structure.nodes) > _LONG:
        _compute_parts(structure, node)
    _compute_whole(node, structure)


def _compute_whole(node: Node, structure: Structure) -> None:
    known = structure
    if any(n.value is not None and n.args for n in structure.nodes):
        known = Structure([node], lambda n: n.value is not None and bool(n.args))
    bundles = [n for n in known.nodes if type(n.call) is Gradient]
    if not bundles and not any(map(_needs_gradient, known.inputs)):
        # Arithmetic on results, as in a running mean of the loss, isn't worth compiling.
        _compute_on_pytorch(known, [node])
        return
    # The gradients of one call are mostly read one after the other.
    siblings = [alias() for bundle in bundles if bundle.call.inputs > 1 for alias in bundle.aliases]
    roots = [node, *[handle.node for handle in siblings if type(handle) is Lazy]]
    if len(roots) > 1:
        structure = Structure(roots)
    outputs = [n for n in dict.fromkeys([*roots, *by_products(structure)]) if n.value is None]
    try:
        values = computed(Task(structure, outputs), "a read")
    except Fallback as fallback:
        current().refuse(str(fallback), excused=type(fallback) is NotFinite)
        current().run.fallbacks += 1
        _compute_on_pytorch(structure, outputs)
        return
    for output, value in zip(outputs, values, strict=True):
        output.value = in_layout(value, output.type)


def _compute_parts(structure: Structure, top: Node) -> None:
    """Compute detached results one by one. Those of a loop over batches then share a program."""
    detached = [n for n in structure.nodes if n.base and not n.type.requires_grad]
    parts = {n.base: None for n in detached if n.base and n.base.args and n.base is not top}
    for part in sorted(parts, key=lambda n: n.serial) if len(parts) > 2 else ():
        if part.value is None and part.type.requires_grad:
            _compute_whole(part, Structure([part]))


def _needs_gradient(node: Node) -> bool:
    return type(node.call) is Type and node.type.requires_grad and node.spent is None


def _compute_on_pytorch(structure: Structure, outputs: Sequence[Node]) -> None:
    values = structure.evaluate(lambda n: n.snapshot.copy() if n.snapshot else n.value, run_node)
    for node in outputs:
        node.value = node.type.empty().copy_(values[node].detach())


def _memory_of(base: Node, kept: bool) -> Any:
    if type(base.call) is Type:
        return base.snapshot.alias.detach()  # type: ignore[union-attr]
    if base.value is None:
        with usual_context():
            _compute(base)
    if kept and not base.snapshot:
        base.snapshot = Snapshot(base.value, type_of(base.value))
    return base.value.detach()


def _view(node: Node, made: dict[Node, Any]) -> Any:
    """Return `node` as a real view of its base, which is in `made`."""
    views = []
    while node not in made:
        maker, place = node.args[0] if type(node.call) is int else node, _result_of(node).alias
        views.append((node, maker, place))
        node = maker.args[place]
    for view, maker, place in reversed(views):
        args = [made[node] if n == place else arg.type.empty() for n, arg in enumerate(maker.args)]
        with usual_context():
            result = maker.call.run(args)
        made[node := view] = result if view is maker else result[view.call]
    return made[node]


def value_of(node: Node, kept: bool = True) -> Any:
    """Return a real tensor without history. If it may be `kept`, writes to it are watched for."""
    base = node.base or node
    return _view(node, {base: _memory_of(base, kept)})


def with_history(node: Node, leaves: Sequence[Any] = (), kept: bool = True) -> Any:
    """Return the value of `node` as PyTorch would print it. No pass can enter its history."""
    value, result = value_of(node, kept), _result_of(node)
    if not node.type.requires_grad:
        return value
    with usual_context():
        return with_spent_history(value, result.history if result else "GradientBackward", leaves)


def is_finished(node: Node, any_size: bool = False) -> bool:
    """Whether `node` needs no gradient, or is a loss whose graph has been freed.

    A larger result may be in a part of that graph which still works, so it keeps its true history.
    """
    if not node.type.requires_grad:
        return True
    return (any_size or node.type.size == 1) and _spent_leaves(node) is not None


def settle(handle: Lazy, any_size: bool = False) -> bool:
    """Make `handle` real if it is finished, with the other views of its memory. Say if it was."""
    if not is_finished(handle.node, any_size):
        return False
    base = handle.node.base or handle.node
    leaves = _spent_leaves(base) if handle.node.type.requires_grad else None
    if type(base.call) is Type:
        root = value_of(base) if leaves is None else base.value
    else:
        root = value_of(base) if leaves is None else with_history(base, leaves)
    made, holders = {base: root}, [handle, *[holder() for holder in (base.handle, *base.aliases)]]
    with undisguised(holders):
        views = {
            id(h): (h, _view(h.node, made))
            for h in holders
            if type(h) is Lazy
            and (h.node.base or h.node) is base
            and (leaves is not None or not h.node.type.requires_grad)
        }
        for holder, view in views.values():
            make_real(holder, view)
    return True


def _spent_leaves(top: Node) -> Sequence[Any] | None:
    """Return the leaves of a pass that has freed part of the history of `top`, if one has."""
    nodes, seen = [top] * top.type.requires_grad, {top}
    for node in nodes:
        if node.spent is not None:
            return node.spent
        if type(node.call) is not Gradient:
            new = [a for a in node.args if a not in seen and (not a.type or a.type.requires_grad)]
            seen.update(new)
            nodes += new
    return None
