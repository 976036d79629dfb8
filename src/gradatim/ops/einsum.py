"""Products written in Einstein's notation."""

import itertools
import math
import string
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from gradatim import primitives as p
from gradatim.core import dtypes
from gradatim.core.conversion import as_tensor
from gradatim.core.links import Link
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor
from gradatim.core.views import as_view
from gradatim.ir.limits import MOST_FACTORS
from gradatim.ir.sizes import unguarded
from gradatim.ops.diagonals import Diagonal, diagonal, trace
from gradatim.ops.manipulation import Permute
from gradatim.ops.operands import cast, common_size, fitted

__all__ = ["einsum"]

# What a size that isn't known yet counts for, in choosing the order of the products.
_TYPICAL_ROWS = 1000
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class Term(NamedTuple):
    """A factor, with a label for each of its axes."""

    value: Tensor
    labels: Sequence[Hashable]


def _sizes(name: str, terms: Sequence[Term]) -> dict[Hashable, int]:
    sizes: dict[Hashable, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            common = common_size([n for n in (size, sizes.get(label, 1)) if n != 1] or [1])
            if common is None:
                raise ValueError(
                    f"{name}: the shapes {' and '.join(str(x.shape) for x, _ in terms)} don't "
                    f"fit. Axes that run together have the sizes {sizes[label]} and {size}."
                )
            sizes[label] = common
    return sizes


def _unrepeated(term: Term, sizes: dict[Hashable, int]) -> Term:
    """Drop the axes that only broadcast, so that nothing is repeated."""
    pairs = zip(term.labels, term.value.shape, strict=True)
    kept = [(label, size) for label, size in pairs if size != 1 or sizes[label] == 1]
    squeezed = emit(p.reshape, term.value, shape=tuple(size for _, size in kept))
    labels = [label for label, _ in kept]
    return Term(fitted(squeezed, tuple(sizes[label] for label in labels)), labels)


def _reduced(term: Term, needed: Collection[Hashable]) -> Term:
    """Take the diagonal for each repeated label, and sum over the labels that aren't `needed`."""
    x, labels = term.value, list(term.labels)
    while repeats := [label for label in labels if labels.count(label) > 1]:
        label = repeats[0]
        first, second, *more = [axis for axis, other in enumerate(labels) if other == label]
        del labels[second], labels[first]
        if more or label in needed:
            x, labels = diagonal(x, 0, first, second), [*labels, label]
        else:
            x = trace(x, 0, first, second, x.dtype)
    summed = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    return Term(emit(p.reduce_sum, x, axes=summed), [i for i in labels if i in needed])


def _needed(terms: Sequence[Term], without: Collection[int], out: Sequence[Hashable]) -> list[Any]:
    others = [term.labels for index, term in enumerate(terms) if index not in without]
    return list(dict.fromkeys(itertools.chain(out, *others)))


def _cheapest_pair(
    terms: Sequence[Term], sizes: dict[Hashable, int], out: Sequence[Hashable]
) -> tuple[int, int]:
    """Prefer factors that share a label, then the product that frees most memory."""

    def entries(labels: Collection[Hashable]) -> int:
        return math.prod(_TYPICAL_ROWS if unguarded(sizes[i]) else sizes[i] for i in labels)

    sets = [set(term.labels) for term in terms]
    uses = Counter(itertools.chain(out, *sets))

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        left, right = sets[pair[0]], sets[pair[1]]
        kept = [label for label in left | right if uses[label] > (label in left) + (label in right)]
        growth = entries(kept) - entries(left) - entries(right)
        return left.isdisjoint(right), growth, entries(left | right)

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def _product(a: Term, b: Term, needed: Sequence[Hashable]) -> Term:
    kept = [label for label in needed if label in a.labels or label in b.labels]
    summed = [label for label in a.labels if label not in kept]
    left, right = (
        tuple(kept.index(i) if i in kept else -1 - summed.index(i) for i in term.labels)
        for term in (a, b)
    )
    return Term(emit(p.contract, a.value, b.value, left=left, right=right), kept)


def contracted(name: str, terms: Sequence[Term], out: Sequence[Hashable]) -> Tensor:
    """Multiply `terms` and sum over the labels that `out` lacks, in the body of an operator."""
    sizes, dtype = _sizes(name, terms), dtypes.promote(*[x.dtype for x, _ in terms])
    left = [_unrepeated(Term(cast(x, dtype), labels), sizes) for x, labels in terms]
    left = [_reduced(term, _needed(left, [index], out)) for index, term in enumerate(left)]
    while len(left) > 1:
        first, second = pair = _cheapest_pair(left, sizes, out)
        left[first] = _product(left[first], left[second], _needed(left, pair, out))
        del left[second]
    ((result, labels),) = left
    return emit(p.permute, result, axes=tuple(labels.index(label) for label in out))


def _labels(text: str, unnamed: int) -> list[Any]:
    """Return the letters of `text`. The axes under its ellipsis count back from -1."""
    before, ellipsis, after = text.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"einsum: {text!r} must be made of letters and at most one '...'.")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]


def _term(text: str, x: Tensor) -> Term:
    labels = _labels(text, x.ndim - len(_labels(text, 0)))
    if len(labels) != x.ndim:
        raise ValueError(f"einsum: {text!r} doesn't name each axis of the shape {x.shape}.")
    for label in labels:
        sizes = [size for size, other in zip(x.shape, labels, strict=True) if other == label]
        if common_size(sizes) is None:
            raise ValueError(f"einsum: {text!r} repeats {label!r} for unequal axes of {x.shape}.")
    return Term(x, labels)


def _inputs(subscripts: str) -> list[str]:
    return subscripts.replace(" ", "").partition("->")[0].split(",")


@operator
def _einsum(subscripts: str, *operands: Tensor) -> Tensor:
    texts = _inputs(subscripts)
    if len(texts) != len(operands):
        raise ValueError(f"einsum: {subscripts!r} has {len(texts)} operands, got {len(operands)}.")
    if len(operands) > MOST_FACTORS:
        raise ValueError(
            f"einsum: {len(operands)} operands are past the limit of {MOST_FACTORS}. Multiply "
            "them in groups."
        )
    terms = list(map(_term, texts, operands))
    return contracted("einsum", terms, _output(subscripts, terms))


def _output(subscripts: str, terms: Sequence[Term]) -> list[Any]:
    """Return the labels of the result."""
    _, arrow, output = subscripts.replace(" ", "").partition("->")
    uses = Counter(label for term in terms for label in term.labels)
    unnamed = sum(isinstance(label, int) for label in uses)
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if uses[letter] == 1)
    out = _labels(output, unnamed)
    if len(set(out)) != len(out) or not set(out) <= set(uses):
        raise ValueError(
            f"einsum: the output of {subscripts!r} repeats a letter, or has a new one."
        )
    if unnamed and "..." not in output:
        raise ValueError(
            f"einsum: the output of {subscripts!r} needs a '...', as an input has one."
        )
    return out


def _links(subscripts: str, x: Tensor) -> list[Link]:
    """Return the way from `x` to a result that only rearranges it, or else nothing."""
    term = _term(_inputs(subscripts)[0], x)
    labels, out = list(term.labels), _output(subscripts, [term])
    if set(labels) != set(out):
        return []
    links: list[Link] = []
    sizes = dict(zip(labels, x.shape, strict=True))
    while repeats := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = [axis for axis, label in enumerate(labels) if label == repeats[0]]
        links.append(Diagonal(0, (first, second), sizes[repeats[0]], writable=True))
        del labels[second], labels[first]
        labels.append(repeats[0])
    return [*links, Permute(tuple(map(labels.index, out)))]


def _as_text(sublist: Sequence[Any]) -> str:
    if not all(item is ... or item in range(len(_LETTERS)) for item in sublist):
        raise ValueError(f"einsum: labels must be ... or integers from 0 to 51, got {sublist}.")
    return "".join("..." if item is ... else _LETTERS[item] for item in sublist)


def einsum(subscripts: Any, /, *operands: Any, optimize: Any = True) -> Tensor:
    """Return the sum of products that `subscripts` describes, as NumPy's `einsum` does.

    Operands are multiplied in pairs, in a greedily chosen order, whatever `optimize` says.
    """
    if not isinstance(subscripts, str):
        # Each operand is followed by its labels, and the labels of the output may come last.
        items = (subscripts, *operands)
        output = "->" + _as_text(items[-1]) if len(items) % 2 and operands else ""
        subscripts, operands = ",".join(map(_as_text, items[1::2])) + output, items[:-1:2]
    tensors = [as_tensor(x) for x in operands]
    result = _einsum(subscripts, *tensors)
    if len(tensors) == 1 and result.ndim and (links := _links(subscripts, tensors[0])):
        return as_view(result, tensors[0], *links)
    return result
