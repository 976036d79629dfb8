"""Falling back: the recorded calls run on PyTorch after all, and lazy tensors become real."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from gradatim.torch.calls import run_node, usual_context
from gradatim.torch.graph import Node, Structure
from gradatim.torch.lazy import Spent, alive, make_real, undisguised


def run_all_on_pytorch() -> None:
    """Leave every lazy tensor as PyTorch would have: its history, its views and its errors."""
    if handles := alive():
        with undisguised(handles):
            _replay(handles)


def _replay(handles: list[Any]) -> None:
    with torch._C.DisableTorchFunction(), usual_context(), contextlib.ExitStack() as rewinds:

        def rewind(node: Node) -> None:
            snapshot = (node.base or node).snapshot
            if snapshot and snapshot.changed():
                rewinds.enter_context(snapshot.rewound())

        leaves: dict[int, Any] = {}

        def given(node: Node) -> Any:
            if not (snapshot := node.snapshot):
                return node.value
            if (tensor := snapshot.tensor()) is None:
                tensor = snapshot.alias.detach().requires_grad_(node.type.requires_grad)
            return leaves.setdefault(id(tensor), tensor)

        def apply(node: Node, operands: list[Any]) -> Any:
            for arg in node.args:
                rewind(arg)
            result = run_node(node, operands)
            if node.type:
                share(node, result)
            for pick in picks.get(node, ()):
                share(pick, result[pick.call])
            return result

        shared = []

        def share(node: Node, result: Any) -> None:
            """Move `result` into the memory that the user was given for it."""
            if node.snapshot:
                shared.append((result, result.data, node.snapshot))
                result.data = node.value

        structure = Structure([handle.node for handle in handles])
        picks: dict[Node, list[Node]] = {}
        for node in structure.nodes:
            if type(node.call) is int:
                picks.setdefault(node.args[0], []).append(node)
        values = structure.evaluate(given, apply)
        rewinds.close()
        for result, saved, snapshot in shared:
            if snapshot.changed():
                saved.copy_(snapshot.alias)
            if snapshot.alias._version != snapshot.version:
                torch.autograd.graph.increment_version(result)
        for node, value in values.items():
            if node.spent is not None and node.args and value.grad_fn:
                value.grad_fn.register_prehook(lambda _: Spent.backward(None))
        # A gradient may be the very tensor that another node is, such as its seed.
        taken = set(leaves)
        results = []
        for handle in handles:
            value = values[handle.node]
            with torch.enable_grad():
                results.append(value.view_as(value) if id(value) in taken else value)
            taken.add(id(value))
        for handle, result in zip(handles, results, strict=True):
            make_real(handle, result)
