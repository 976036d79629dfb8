"""Take a weight's gradient after its loop, in one product over all the steps.

    loop(g ↦ g + aᵀ @ b)  →  g + stack(a)ᵀ @ stack(b)

With few rows in a step, as in a recurrent network, the factors are smaller than their product.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradatim import primitives as p
from gradatim.compiler.rewrite.sums import SumTrees
from gradatim.control.base import Structured, has_control_flow
from gradatim.control.loops import LOOP
from gradatim.control.mapped import is_small
from gradatim.control.structure import Loop
from gradatim.ir import Node, rebuild, toposort
from gradatim.ir.graph import reapply

# For all the stacks of one loop. Larger ones would leave the cache.
_MOST_BYTES = 32 * 2**20
_FEWEST_STEPS = 4


class _Product(NamedTuple):
    """A term of a sum. It is some `views` of a product, whose factors have these `labels`."""

    factors: Sequence[Node]
    labels: Sequence[Sequence[int]]
    ndim: int
    views: list[Node]

    def over_steps(self, stacks: Mapping[Node, Node]) -> Node:
        (a, b), (left, right), step = self.factors, self.labels, self.ndim
        total = p.contract_as(stacks[a], (step, *left), stacks[b], (step, *right), range(step))
        for view in reversed(self.views):
            total = reapply(view, [total])
        return total


def defer_products(outputs: Sequence[Node]) -> Sequence[Node]:
    def replace(node: Node, args: list[Node]) -> Node | None:
        if not isinstance(node.op, Structured) or (node.op is LOOP and is_small(node)):
            return None
        call = node.op.mapped(node, args, lambda body: defer_products(body.outputs))
        is_scan = call.op is LOOP and not call.params["conditional"]
        return (is_scan and _deferred(Loop.of(call))) or call

    return rebuild(outputs, replace) if has_control_flow(outputs) else outputs


def _deferred(loop: Loop) -> Node | None:
    assert loop.length is not None
    ends = [*[carry.output for carry in loop.carries], *loop.ys]
    uses = Counter([*ends, *[arg for node in toposort(ends) for arg in node.args]])
    trees, stacked = SumTrees(ends), dict[Node, None]()
    products: dict[Node, list[_Product]] = {carry.input: [] for carry in loop.carries}
    for index, (x, _, output, _) in enumerate(loop.carries):
        tree = trees.at(output)
        if not tree or x not in tree.terms or uses[x] > 1 or uses[output] > 1:
            continue
        kept = []
        for term in tree.terms:
            product = _as_product(term, uses)
            more = stacked | dict.fromkeys(product.factors) if product else {}
            if product and _pays(term, product.factors, list(more), loop.length):
                products[x].append(product)
                stacked = more
            else:
                kept.append(term)
        if products[x]:
            loop.carries[index] = loop.carries[index]._replace(output=p.total(kept) or x)
    if not stacked:
        return None
    finals, stacks = loop.build(products, [*loop.ys, *[y for y in stacked if y not in loop.xs]])
    totals = [
        p.total([finals[x], *[product.over_steps(stacks | loop.xs) for product in own]])
        for x, own in products.items()
    ]
    return p.pack([*totals, *[stacks[y] for y in loop.ys]])


def _pays(term: Node, factors: Sequence[Node], stacked: Sequence[Node], length: int) -> bool:
    if sum(x.type.size for x in factors) >= term.type.size:
        return False
    return length >= _FEWEST_STEPS and length * sum(x.type.nbytes for x in stacked) <= _MOST_BYTES


def _as_product(term: Node, uses: Mapping[Node, int]) -> _Product | None:
    views = []
    while term.op in (p.permute, p.reshape) and uses[term] == 1:
        views.append(term)
        term = term.args[0]
    if uses[term] > 1 or term.op not in (p.contract, p.mul):
        return None
    if term.op is p.contract:
        return _Product(term.args, (term.params["left"], term.params["right"]), term.ndim, views)
    # An outer product multiplies two broadcasts.
    sides = list(map(p.unbroadcast, term.args))
    labels = [[axis for axis, size in enumerate(x.shape) if size != 1] for x in sides]
    factors = [p.reshape(x, shape=p.squeezed(x.shape)) for x in sides]
    whole = {*labels[0], *labels[1]} == {*range(term.ndim)}
    return _Product(factors, labels, term.ndim, views) if whole else None
