"""Make one loop of a sparse matrix's product, which then stores nothing for each entry.

    scatter_add(values * gather(x, columns), rows)  →  sparse_product(x, values, rows, columns)

Values that are computed for this product alone are better off in tiles, so those stay as they are.
"""

from collections.abc import Sequence

import numpy as np

from gradatim import primitives as p
from gradatim.compiler.codegen.instructions import COPY
from gradatim.compiler.rewrite.control import in_bodies
from gradatim.compiler.views import VIEWS, source_of
from gradatim.control.base import has_control_flow
from gradatim.ir import Node, Type, array_type, consumers, rebuild, toposort

#: A shorter list may be in a loop that runs in registers.
_FEWEST_ENTRIES = 256


class _SparseProduct(p.Primitive):
    """It adds in double precision, since any number of terms may fall in one row."""

    def result_type(self, x: Type, *lists: Type, size: int) -> Type:
        return array_type((size, *x.shape[1:]), np.dtype(np.float64))

    def _folds(self, type: Type, args: Sequence[Node]) -> bool:
        return False


SPARSE_PRODUCT = _SparseProduct("sparse_product")


def fuse_sparse_products(outputs: Sequence[Node]) -> Sequence[Node]:
    if has_control_flow(outputs):
        outputs = in_bodies(outputs, fuse_sparse_products)
    readers = consumers(toposort(outputs))
    if not any(node.op is p.scatter_add for node in readers):
        return outputs

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op is not p.scatter_add or len(readers[node.args[0]]) > 1 or not _suits(node):
            return None
        terms, rows = args
        for read, values in (terms.args, terms.args[::-1]) if terms.op is p.mul else ():
            if read.op is not p.gather or read.params["axis"] or source_of(values).args:
                continue
            x, lists = read.args[0], [p.unbroadcast(values), rows, read.args[1]]
            listed = p.resized((1,) * x.ndim, 0, terms.shape[0])
            # The length comes last, since comparing it limits the sizes that the program serves.
            if all(own.shape == listed for own in lists) and listed[0] >= _FEWEST_ENTRIES:
                values, rows, columns = (p.reshape(own, shape=terms.shape[:1]) for own in lists)
                dense = COPY(x) if x.op in VIEWS and x.ndim > 1 else x
                indices = map(_as_given, (rows, columns), (node.shape[0], x.shape[0]))
                product = SPARSE_PRODUCT(dense, values, *indices, size=node.shape[0])
                return p.convert(product, dtype=node.dtype)
        return None

    return rebuild(outputs, replace)


def _suits(node: Node) -> bool:
    return node.dtype.kind == "f" and not node.params["axis"] and node.ndim <= 2


def _as_given(index: Node, size: int) -> Node:
    """Skip a `position`, since the kernel counts from the front by itself."""
    return index.args[0] if index.op is p.position and index.params["size"] == size else index
