"""The cost model. Every choice of the scheduler is a comparison of the prices here.

The unit is the time of one multiply-add in a matrix product. Sizes may be formulas: comparing one
records a guard, so what must follow every size, such as a count of chunks, is `derived`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import is_costly
from gradatim.compiler.codegen.kernels.routines import Routine
from gradatim.compiler.lowerings import LOOKUPS
from gradatim.compiler.schedule.axes import sizes_by_label
from gradatim.compiler.target import Target
from gradatim.compiler.views import VIEWS
from gradatim.ir import Node
from gradatim.ir.sizes import derived

#: An elementwise operation on one entry: an addition or the like, and a division or a function.
CHEAP, COSTLY = 2, 40
#: An entry that is looked up, which goes through a transposition.
LOOKUP = 32
#: Storing one entry and reading it back: in a tile's scratch; in memory, in the order of the
#: tiles; and in a whole array, which transposes it on the way out of a tile and on the way in.
IN_SCRATCH, IN_MEMORY, IN_ARRAY = 24, 40, 80
#: Starting a line of a loop nest, and its scalar remainder, cost as much as this many entries.
LINE = 8

#: This many rows fill the lanes, and a tile with this many features for each row fills the cache.
FULL_LANES, MANY_FEATURES = 16, 4096
# An axis this long is taken for the rows even where it comes last, as in `weights @ x.T`.
_LONGER_THAN_FEATURES = 1024
#: The vectors of rows in a tile, unless the cache is short of room or the work is slight.
USUAL_VECTORS = 8
# The work for one lane of a tile below which the calls of kernels take much of the time.
_CALL = 512

#: Moving one entry between rows in the lanes and features in the lanes.
TRANSPOSITION = 16
# Adding up the lanes of a sum, for one entry.
_FOLD = 2
# From this width, the transposed kernel's larger blocks save more loads than it spends.
_WIDE = 32
# Weights that stay in the cache are read in place. A copy pays once it serves this many rows.
_LARGEST_UNPACKED, _PACK = 2**16, 512

# A chunk must be worth handing to a thread, and clearing and adding up each of its accumulators.
_CHUNK, _ACCUMULATOR, _TABLE_ENTRY = 100_000, 1024, 512
# Enough for 256 threads to finish together, unless the chunks' sums would take too much memory.
_MOST_CHUNKS, _MOST_PARTIAL_SUMS = 1024, 2**25
# A loop over whole arrays is bound by memory, and its chunks have no sums to add up.
_ENTRIES_PER_CHUNK, _MOST_LOOP_CHUNKS = 16384, 256


def per_entry(node: Node) -> int:
    """Return the cost of one entry of `node`, or of one term if it reduces."""
    if node.op is p.contract:
        return 1
    if isinstance(node.op, Routine):
        return COSTLY
    return LOOKUP if node.op in LOOKUPS else COSTLY if is_costly(node) else CHEAP


def cost_of(node: Node) -> int:
    """Return the cost of computing `node` once."""
    if isinstance(node.op, Routine):
        return CHEAP * node.op.work(node)
    if node.op is p.scatter_add:
        return per_entry(node) * node.args[0].type.size
    return 0 if node.op in VIEWS else per_entry(node) * math.prod(sizes_by_label(node).values())


def total(nodes: Iterable[Node]) -> int:
    return sum(map(cost_of, nodes))


def of_step(nodes: Iterable[Node]) -> int:
    """Return about what one step of a loop costs, with the calls of its kernels."""
    return sum(_CALL + cost_of(node) for node in nodes if node.args) + _CALL


# Store, or compute again


def worth_storing(values: Iterable[Node], price: int, recomputing: int) -> bool:
    """Whether storing `values` at this price costs less than `recomputing` them does."""
    return price * sum(value.type.size for value in values) < recomputing


def expensive(
    reads: Mapping[Node, Iterable[Node]], price: int, kept: Callable[[Node], bool]
) -> Iterator[Node]:
    """Yield the keys of `reads` whose entries cost at least `price` to compute again.

    The keys are in topological order. Any other node is at hand, and so is an expensive one that
    will be `kept`.
    """
    runs: dict[Node, int] = {}
    for node, sources in reads.items():
        own = (
            price if node.op is p.contract or isinstance(node.op, p.Reduction) else per_entry(node)
        )
        run = own + max([0, *[runs.get(source, 0) for source in sources]])
        if run >= price:
            yield node
        if run < price or not kept(node):
            runs[node] = run


# Rows


def tile_gain(node: Node, label: int) -> int:
    """Return the work of a sum or a product that tiles along `label` would do at full speed."""
    sizes = sizes_by_label(node)
    firsts = [labels[0] for labels in p.primitive_of(node).labels(node) if labels]
    # A product's operands come in either order, so prefer the axis that also leads the result.
    first = 0 if 0 in firsts else firsts[0]
    leading = None if first is None else list(sizes).index(first)
    values = tuple(value.type.size for value in (node, *node.args))
    gain: int = derived(
        _tile_gain, tuple(sizes.values()), list(sizes).index(label), leading, values
    )
    return gain


def _tile_gain(sizes: Sequence[int], axis: int, leading: int | None, values: Sequence[int]) -> int:
    rows, longest = sizes[axis], max(sizes)
    # Where two axes cover much the same work, the leading one is the likelier to be the rows.
    if leading is not None and longest >= _LONGER_THAN_FEATURES and longest >= 8 * sizes[leading]:
        leading = sizes.index(longest)
    work, features = math.prod(sizes) * (2 if leading == axis else 1), max(values) // rows
    # A layer's width is shared by every set of points, so its class would otherwise outweigh each.
    if leading is not None and sizes[leading] >= 8 * rows:
        work //= 4
    # Few rows of ordinary width still count in full, so that their number changes no kernel.
    if features > _LONGER_THAN_FEATURES and rows < FULL_LANES:
        work = work * rows // FULL_LANES
    return work if features <= MANY_FEATURES else int(work * math.sqrt(MANY_FEATURES / features))


def streams(nodes: Mapping[Node, int], sources: Iterable[Node]) -> bool:
    """Whether sums should read their `sources` in place: moving them would be most of the work.

    Each of `nodes` comes with the label of the axis that tiles would go along.
    """
    # A tile keeps a short line in the cache between its own sum and what reads that, as in softmax.
    per_line = any(isinstance(n.op, p.Reduction) and label >= 0 for n, label in nodes.items())
    # The lines must fill the vectors of a sum. Longer sums than these lose digits.
    shortest = 512 if per_line else 64
    lines = [
        x.type.size
        for x in sources
        if x.ndim > 1 and shortest <= x.shape[-1] < 2**15 and 2 <= math.prod(x.shape[:-1]) < 2**15
    ]
    if not lines:
        return False
    most = max(lines)
    return all(math.prod(sizes_by_label(node).values()) <= most for node in nodes)


def tiles_beat_lines(
    rows: int, nodes: Collection[Node], joins: Iterable[Node], moved: Iterable[Node]
) -> bool:
    """Whether tiles beat loops that go row by row, for work that sums nothing.

    The loops pass through memory at each of the `joins`. Tiles transpose the values `moved`.
    """
    loops = LINE * rows * sum(map(per_entry, nodes))
    loops += IN_MEMORY // 2 * sum(node.type.size for node in joins)
    if loops <= IN_ARRAY // 2 * sum(value.type.size for value in moved):
        return False
    return rows >= 4 * FULL_LANES and all(4 * n.type.size <= MANY_FEATURES * rows for n in nodes)


def merges_axes(rows: int, features: int, adds_a_pass: Callable[[], bool]) -> bool:
    """Whether further axes should join a first axis of `rows`, each with this many `features`."""
    # Up to a point, overflowing the cache costs less than a second pass over the rows does.
    if 4 * rows < 3 * FULL_LANES or features > 8 * MANY_FEATURES:
        return True
    return 2 * features > MANY_FEATURES and not adds_a_pass()


# Products


def packs_weights(size: int, uses: int) -> bool:
    """Whether to copy `size` bytes of weights into the order of their reads, for so many rows."""
    return size > _LARGEST_UNPACKED and uses >= _PACK


def transposes_for_sums(m: int, n: int, columns: int, lanes: int) -> bool:
    """Whether an m by n matrix of sums, over `columns` vectors of rows, should have n in the lanes.

    That transposes one operand, and may leave lanes idle. Otherwise each sum's lanes are added up.
    """
    idle = (n + lanes - 1) // lanes * lanes - n
    if min(m, n) >= _WIDE and not idle:
        return True
    return columns * (m * idle + n * TRANSPOSITION) <= m * n * _FOLD


# Tiles and chunks


def vectors_in_tile(
    nodes: Sequence[Node], rows: int, sums: Container[Node], lanes: int, target: Target
) -> int:
    """Return how many vectors of rows a tile holds. It doesn't depend on the number of rows."""
    # Most of the scratch is what products write, and what sums read.
    written = [n.type.size // rows * n.dtype.itemsize for n in nodes if _writes_product(n, sums)]
    summed = [n.args[0] for n in nodes if isinstance(n.op, p.Reduction)]
    read = max((x.type.size // rows * x.dtype.itemsize for x in summed), default=0)
    per_vector = (sum(written) + read) * lanes
    if per_vector > target.l2_bytes:
        return 1
    # With a quarter of the L2 for all layers, one layer tends to stay in the L1. But products lose
    # speed below four vectors, so that takes more.
    vectors = USUAL_VECTORS if 4 * USUAL_VECTORS * per_vector <= target.l2_bytes else 4
    if vectors * per_vector > target.l2_bytes:
        vectors = 2
    # With few features, a longer tile spreads the cost of the calls.
    per_row = total(nodes) // rows
    while USUAL_VECTORS <= vectors < 64 and vectors * per_row <= _CALL:
        vectors *= 2
    return vectors


def _writes_product(node: Node, sums: Container[Node]) -> bool:
    return node.op is p.contract and node not in sums


def tile_chunks(work: int, rows: int, tile: int, accumulators: int, table_entries: int) -> int:
    """Return how many chunks the tiles of a region are grouped in."""
    chunks: int = derived(_tile_chunks, work, rows, tile, accumulators, table_entries)
    return chunks


def _tile_chunks(work: int, rows: int, tile: int, accumulators: int, table_entries: int) -> int:
    overhead = _ACCUMULATOR * accumulators + _TABLE_ENTRY * table_entries
    room = max(64, _MOST_PARTIAL_SUMS // max(1, accumulators + table_entries))
    affordable = work // max(1, overhead)
    # The sums' cost grows with the chunks, and the wait for the last chunk shrinks with them.
    balanced = min(affordable, max(math.isqrt(32 * affordable), affordable // 8))
    most = max(1, min(work // _CHUNK, max(2, balanced), room, _MOST_CHUNKS))
    tiles = -(-rows // tile)
    # A power of two divides evenly among the usual numbers of cores.
    return tiles if tiles <= most else 1 << (most.bit_length() - 1)


def loop_chunks(entries: int, length: int, multiple: int = 1) -> tuple[int, int]:
    """Divide an axis of a loop over `entries`. Return a chunk's length, and their number."""
    part = derived(_chunk_length, entries, length, multiple)
    return part, derived(_parts, length, part)


def _chunk_length(entries: int, length: int, multiple: int) -> int:
    part = -(-length // max(1, min(entries // _ENTRIES_PER_CHUNK, _MOST_LOOP_CHUNKS, length)))
    return part + -part % multiple


def _parts(length: int, part: int) -> int:
    return -(-length // part)
