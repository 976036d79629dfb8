"""Derivatives of any order, of ordinary array code, compiled to native code."""

import typing as _typing
from math import e as e, inf as inf, nan as nan, pi as pi

import gradatim.launcher as _launcher  # noqa: F401 (makes a rank's failure end its job)
import gradatim.ops.methods as _methods  # noqa: F401 (gives tensors their methods)
from gradatim.core import exports as _exports, foreign as _foreign
from gradatim.core.context import enable_grad as enable_grad, no_grad as no_grad
from gradatim.core.conversion import detach as detach, to_tensor as to_tensor, variable as variable
from gradatim.core.dispatch import detect_anomaly as detect_anomaly
from gradatim.core.dtypes import *
from gradatim.core.tensor import Tensor as Tensor
from gradatim.eager.grad import grad as grad
from gradatim.eager.pylayer import PyLayer as PyLayer
from gradatim.ops.data_types import NamespaceInfo as _NamespaceInfo
from gradatim.ops.public import *

__version__ = "0.1.0"
__array_api_version__ = "2025.12"
__array_namespace_info__ = _NamespaceInfo

newaxis = None

# These are imported when first used, so that importing the library is quick.
_SUBPACKAGES = (
    *("calculus", "distributed", "export", "fft", "func", "linalg", "nn", "optim", "prim"),
    *("random", "solvers", "sparse", "special", "static", "testing", "tree"),
)
_HOMES = {
    "get_num_threads": "compiler.run.threads",
    "jit": "tracing.jit",
    "load": "io",
    "operator": "tracing.operators",
    "print": "func.printing",
    "save": "io",
    "seed": "random",
    "set_num_threads": "compiler.run.threads",
}

if _typing.TYPE_CHECKING:
    from gradatim import (
        calculus as calculus,
        distributed as distributed,
        export as export,
        fft as fft,
        func as func,
        linalg as linalg,
        nn as nn,
        optim as optim,
        prim as prim,
        random as random,
        solvers as solvers,
        sparse as sparse,
        special as special,
        static as static,
        testing as testing,
        tree as tree,
    )
    from gradatim.compiler.run.threads import (
        get_num_threads as get_num_threads,
        set_num_threads as set_num_threads,
    )
    from gradatim.func.printing import print as print
    from gradatim.io import load as load, save as save
    from gradatim.random import seed as seed
    from gradatim.tracing.jit import jit as jit
    from gradatim.tracing.operators import operator as operator
else:
    # Type checkers would take a computed list for an empty one, and `__getattr__` for any name.
    __all__ = [*_exports.exported(globals()), *_HOMES, *_SUBPACKAGES]
    __getattr__ = _exports.lazy_imports(__name__, _HOMES, _foreign.FUNCTIONS, _SUBPACKAGES)

    def __dir__() -> list[str]:
        return [*__all__, *[name for name in globals() if name.startswith("__")]]
