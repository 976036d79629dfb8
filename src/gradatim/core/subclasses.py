"""Subclasses of NumPy's array that mean more than their entries. A tensor would lose the rest."""

from typing import Any

import numpy as np

_ARITHMETIC = ("__array_ufunc__", "__add__", "__mul__")
_NESTS = (list, tuple)


def check_plain(data: Any) -> None:
    """Raise if `data`, or an array in nested lists, has a mask, units or the like."""
    if isinstance(data, _NESTS):
        # A long list of numbers costs one pass in C.
        if any(issubclass(kind, (*_NESTS, np.ndarray)) for kind in set(map(type, data))):
            for item in data:
                check_plain(item)
    elif type(data) is np.ndarray or not isinstance(data, np.ndarray):
        return
    elif isinstance(data, np.ma.MaskedArray):
        if np.ma.is_masked(data):
            raise TypeError(
                "A tensor has no mask, so the masked entries of this array would count as data. "
                "Pass array.compressed(), or array.filled(value) and select with gd.where."
            )
    elif not isinstance(data, np.matrix) and any(
        getattr(type(data), name) is not getattr(np.ndarray, name) for name in _ARITHMETIC
    ):
        raise TypeError(
            f"A {type(data).__name__} has arithmetic of its own, as for units, which a tensor "
            "would lose. Pass np.asarray(array) if its bare numbers are meant."
        )


def check_elementwise(data: Any) -> None:
    """Raise for a `np.matrix`, where its `*` or `**` would become that of a tensor."""
    if isinstance(data, np.matrix):
        raise TypeError(
            "For a np.matrix, * and ** are matrix products, and for a tensor they work on each "
            "entry. Pass np.asarray(matrix), and write @ for the product."
        )
