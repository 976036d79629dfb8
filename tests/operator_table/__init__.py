"""The table of operators, which drives tests/test_operators.py and the manual's list.

Each module here whose name has no leading underscore is a family. It holds `CASES`, a list of
entries, and perhaps `NOTES`, a dict from an operator's name to a sentence for the manual on its
convention at kinks and ties. Every public operator must be named by some entry. To run a few:

    pytest tests/test_operators.py -k "arithmetic-"     # a family; or -k cumsum
    pytest tests/test_operators.py -k cumsum --full     # every combination of the axes

An entry is Python source over a namespace `xp` and the inputs x, y, z, u, v, w:

    case("xp.sum(x, axis=-1, keepdims=True)")                   # one input, of shape (2, 3)
    case("xp.concat([x, y, x], axis=1)", (2, 1), (2, 0))        # a list; an empty shape
    case("xp.take(x, y)", (4,), integers(-4, 4, (6,)))          # an input with no gradient
    case("xp.linalg.slogdet(x)", invertible((2, 3, 3)))         # several outputs
    case("xp.fft.ifft(x)", complexes((4,)))
    case("x[y] += z; x", (3,), given([0, 0]), (2,))             # statements, then the result
    case("xp.unique_values(x)", data_dependent=True)            # a trace may refuse: TypeError
    case("xp.cdist(x, y)", (2, 3), (4, 3), reference="scipy.spatial.distance.cdist(x, y)")
    case("d = xp.nn.functional.dropout(x, 0.5); xp.where(d == 0, 2 * x, d)", reference="2 * x")
    elementwise("xp.asin(x)", between(-0.9, 0.9), points=[0.0, 1e-8, 0.999])
    elementwise("xp.special.xlogy(x, y)", reals(), positive(), precise="x * mp.log(y)")

Inputs. A bare shape stands for `reals(shape)`. The other domains are in _inputs.py, and `Input`
makes a new one. Give enough of them to try every keyword, broadcasting and an empty shape.

Reference. By default it is the same source, with NumPy for `xp`, scipy.special for `xp.special`
and PyTorch for `xp.nn.functional`; dtypes must then agree too. Otherwise `reference` is source
over the inputs, `xp` as above, `np` and `scipy`, or a function of NumPy arrays. It is run in
double precision, and the operator must keep the precision of its inputs. Only values are asked
of a reference: the expected derivatives come from interpolating it, so the inputs must not lie
on a kink. Where a result isn't unique (the signs of eigenvectors) or is random, return something
of it that is. Outputs that are not floating-point are compared, and not differentiated.

`elementwise` entries take no shapes: the harness tries equal, broadcast and empty ones. They are
also compared with mpmath to order 6, at the sample inputs and at `points` (numbers, or tuples for
several inputs). `precise` is source over scalars and `mp`, or a function; the default is the
entry's own source with mpmath for `xp` and `xp.special`.
"""

import functools
import importlib
import inspect
import pkgutil

import gradatim as gd
from operator_table._entries import case, elementwise
from operator_table._inputs import (
    Input,
    between,
    booleans,
    complexes,
    given,
    integers,
    invertible,
    positive,
    positive_definite,
    reals,
    symmetric,
)

__all__ = [
    "Input",
    "between",
    "booleans",
    "case",
    "complexes",
    "elementwise",
    "families",
    "given",
    "integers",
    "invertible",
    "positive",
    "positive_definite",
    "public_operators",
    "reals",
    "symmetric",
]


def families():
    """Return each family's module, by name."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def public_operators():
    """Return each public operator by its name under `gd`, such as "linalg.solve"."""
    found = {
        name: value
        for name in gd.__all__
        if getattr(value := getattr(gd, name), "__module__", "").startswith("gradatim.ops.")
    }
    for prefix in ("linalg", "fft", "special", "nn.functional"):
        module = functools.reduce(lambda at, name: getattr(at, name, None), prefix.split("."), gd)
        names = getattr(module, "__all__", ())
        found.update({f"{prefix}.{name}": getattr(module, name) for name in names})
    return {name: value for name, value in found.items() if inspect.isfunction(value)}
