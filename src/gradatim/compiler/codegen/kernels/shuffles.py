"""Move entries between the lanes of vectors."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradatim.compiler.codegen.builder import Value


class _Exchange(NamedTuple):
    """Sorts the entries of two vectors: those whose lane lacks `bit`, and those that have it."""

    bit: int
    #: The lanes of the first result, and how far those of the second lie from them.
    order: Sequence[int]
    distance: int

    def __call__(self, a: Value, b: Value) -> tuple[Value, Value]:
        return a.shuffle(self.order, b), a.shuffle([i + self.distance for i in self.order], b)


def _exchanges(like: Value) -> Iterator[_Exchange]:
    """Yield the stages of a transposition. Each shuffle is one instruction, with no table.

    For that it works inside each 128 bits, or moves those whole.
    """
    lanes = like.lanes
    block = min(lanes, 4 if like.bits <= 32 else 2)
    half = block // 2
    for size in (1 << level for level in range(half.bit_length())):
        picks = [i % size + i // (2 * size) * size + lanes * (i // size % 2) for i in range(block)]
        order = [start + pick for start in range(0, lanes, block) for pick in picks]
        yield _Exchange(half // size, order, half)
    evens = [i for i in range(2 * lanes) if not i & block]
    for level in range((lanes // block).bit_length() - 1):
        yield _Exchange(block << level, evens, block)


def transposed(square: Sequence[Value]) -> list[Value]:
    """Transpose as many vectors as each has lanes."""
    groups = {0: list(square)}
    for exchange in _exchanges(square[0]):
        for lane, rows in list(groups.items()):
            pairs = [exchange(a, b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
            groups[lane] = [low for low, _ in pairs]
            groups[lane + exchange.bit] = [high for _, high in pairs]
    return [groups[lane][0] for lane in range(len(square))]


def folded(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Return the vector whose lane i combines all the lanes of `vectors[i]`."""
    rows = list(vectors)
    for exchange in _exchanges(rows[0]):
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        rows = [combine(*exchange(a, b)) for a, b in pairs]
    (result,) = rows
    return result


def narrowed(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all the lanes of a vector."""
    while vector.lanes > 1:
        vector = combine(*vector.halves())
    return vector
