"""A tree as JSON and named arrays.

`None`, bools, ints, floats and strings stand for themselves. All else is a list that starts with
its kind.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradatim.core.conversion import to_tensor
from gradatim.core.tensor import Tensor
from gradatim.io.container import DTYPES, METADATA
from gradatim.ir import Array

_PLAIN = (bool, int, float, str)


def described(tree: Any, arrays: dict[str, Array], path: tuple[Any, ...] = ()) -> Any:
    """Return the description of `tree`, and add its arrays to `arrays`."""
    if isinstance(tree, Tensor):
        return ["tensor", *_stored(tree.numpy(), arrays, path)]
    if isinstance(tree, np.ndarray) and not isinstance(tree, np.ma.MaskedArray):
        return ["array", *_stored(np.asarray(tree), arrays, path)]
    if isinstance(tree, np.number | np.bool_):
        return ["scalar", *_stored(np.asarray(tree), arrays, path)]
    if tree is None or isinstance(tree, _PLAIN):
        return tree
    if isinstance(tree, complex):
        return ["complex", tree.real, tree.imag]
    if isinstance(tree, list | tuple):
        items = [described(item, arrays, (*path, index)) for index, item in enumerate(tree)]
        return ["list" if isinstance(tree, list) else "tuple", *items]
    if isinstance(tree, Mapping):
        pairs = [[described(x, arrays, (*path, pair[0])) for x in pair] for pair in tree.items()]
        return ["dict", *pairs]
    remedy = "Save its state_dict()." if hasattr(tree, "state_dict") else "Convert it to those."
    raise TypeError(
        f"save: {_place(path)} is a {type(tree).__name__}. A checkpoint holds tensors, arrays, "
        f"numbers, strings and None, in dicts, lists and tuples. {remedy}"
    )


def _place(path: tuple[Any, ...]) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in path)


def _stored(array: Array, arrays: dict[str, Array], path: tuple[Any, ...]) -> tuple[str, bool]:
    """Return the name that the array gets, and whether its last axis holds complex parts."""
    given, is_complex = array.dtype, array.dtype.kind == "c"
    if is_complex:
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.kind not in "biuf" or array.dtype.newbyteorder("<") not in DTYPES.values():
        raise TypeError(f"save: {_place(path)} has the dtype {given}, which can't be saved.")
    # The keys of a flat dict stay as they are, so that other libraries find them.
    name = ".".join(map(str, path)).encode(errors="backslashreplace").decode()
    while name in arrays or name == METADATA:
        name += f"#{len(arrays)}"
    arrays[name] = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
    return name, is_complex


def rebuilt(description: Any, arrays: Mapping[str, Array]) -> Any:
    """Undo `described`. What it can't have written raises `ValueError` or another built-in."""
    match description:
        case None | bool() | int() | float() | str():
            return description
        case ["complex", float(real), float(imag)]:
            return complex(real, imag)
        case ["list" | "tuple" as kind, *items]:
            return (list if kind == "list" else tuple)([rebuilt(item, arrays) for item in items])
        case ["dict", *pairs]:
            return {rebuilt(key, arrays): rebuilt(value, arrays) for key, value in pairs}
        case ["tensor" | "array" | "scalar" as kind, str(name), bool(is_complex)]:
            array = arrays[name]
            if is_complex:
                array = array.view(f"c{2 * array.itemsize}").squeeze(-1)
            if kind == "tensor":
                return to_tensor(array)
            return array if kind == "array" else array[()]
    raise ValueError("an entry is of no known kind")
