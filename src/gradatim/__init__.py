"""Derivatives of any order, of ordinary array code, compiled to native code."""

from math import e, inf, nan, pi

import gradatim.ops.methods  # noqa: F401 (gives tensors their methods)
from gradatim import calculus, func, nn, optim, prim, random, static, tree
from gradatim.compiler.threads import get_num_threads, set_num_threads
from gradatim.core.context import enable_grad, no_grad
from gradatim.core.conversion import detach, to_tensor
from gradatim.core.dispatch import detect_anomaly
from gradatim.core.dtypes import (
    float32,
    float64,
    get_default_dtype,
    int32,
    int64,
    set_default_dtype,
)
from gradatim.core.operator import operator
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.eager.pylayer import PyLayer
from gradatim.ir import BOOL as bool
from gradatim.ops.arithmetic import (
    abs,
    add,
    cos,
    divide,
    exp,
    log,
    multiply,
    negative,
    positive,
    pow,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
)
from gradatim.ops.comparison import (
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    not_equal,
    where,
)
from gradatim.ops.creation import (
    arange,
    asarray,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from gradatim.ops.manipulation import (
    astype,
    broadcast_to,
    concat,
    expand_dims,
    matrix_transpose,
    permute_dims,
    reshape,
    squeeze,
    stack,
)
from gradatim.ops.products import matmul
from gradatim.ops.reduction import mean, sum
from gradatim.random import seed
from gradatim.tracing.jit import jit

__version__ = "0.1.0"

newaxis = None

__all__ = [
    "PyLayer",
    "Tensor",
    "abs",
    "add",
    "arange",
    "asarray",
    "astype",
    "bool",
    "broadcast_to",
    "calculus",
    "concat",
    "cos",
    "detach",
    "detect_anomaly",
    "divide",
    "e",
    "enable_grad",
    "equal",
    "exp",
    "expand_dims",
    "eye",
    "float32",
    "float64",
    "full",
    "full_like",
    "func",
    "get_default_dtype",
    "get_num_threads",
    "grad",
    "greater",
    "greater_equal",
    "inf",
    "int32",
    "int64",
    "jit",
    "less",
    "less_equal",
    "linspace",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "matmul",
    "matrix_transpose",
    "mean",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "nn",
    "no_grad",
    "not_equal",
    "ones",
    "ones_like",
    "operator",
    "optim",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prim",
    "random",
    "reshape",
    "seed",
    "set_default_dtype",
    "set_num_threads",
    "sin",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "static",
    "subtract",
    "sum",
    "tanh",
    "to_tensor",
    "tree",
    "where",
    "zeros",
    "zeros_like",
]
