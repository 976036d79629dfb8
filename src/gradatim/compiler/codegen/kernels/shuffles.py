"""Move entries between the lanes of vectors."""

from collections.abc import Callable, Sequence

from gradatim.compiler.codegen.builder import Value


def _exchange(a: Value, b: Value, size: int) -> tuple[Value, Value]:
    """Return the even runs of `size` lanes, from `a` and `b` in turn, and then the odd ones."""
    even = [i + (a.lanes - size if i & size else 0) for i in range(a.lanes)]
    return a.shuffle(even, b), a.shuffle([i + size for i in even], b)


def transposed(square: Sequence[Value]) -> list[Value]:
    """Transpose as many vectors as each has lanes."""
    rows = list(square)
    for size in (1 << level for level in range(len(rows).bit_length() - 1)):
        for i in range(len(rows)):
            if not i & size:
                rows[i], rows[i + size] = _exchange(rows[i], rows[i + size], size)
    return rows


def folded(square: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Return the vector whose lane i combines all the lanes of `square[i]`."""
    rows, size = list(square), 1
    while len(rows) > 1:
        rows = [combine(*_exchange(a, b, size)) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        size *= 2
    return rows[0]


def narrowed(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine the halves of a vector until `lanes` are left."""
    while vector.lanes > lanes:
        vector = combine(*vector.halves())
    return vector
