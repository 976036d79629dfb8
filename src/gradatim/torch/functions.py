"""The table that maps PyTorch's functions to ours.

Each translation has PyTorch's signature, and takes our tensors in PyTorch's dtype for the result.
An argument that it doesn't take or raises on leaves that call to PyTorch.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import gradatim as gd
from gradatim import special
from gradatim.nn import functional as F
from gradatim.torch import formulas as f


class Entry(NamedTuple):
    name: str
    translate: Callable[..., Any]
    #: Whether Python numbers are inputs, so that they can change from step to step.
    numbers: bool = False
    #: Whether masks and integers are converted too, as in arithmetic.
    promotes: bool = False
    compares: bool = False
    writes: bool = False


TABLE: dict[Any, Entry] = {}
_NAMESPACES = {
    "": (torch, torch.Tensor),
    "torch": (torch,),
    "Tensor": (torch.Tensor,),
    "F": (torch.nn.functional,),
    "special": (torch.special,),
    "linalg": (torch.linalg,),
}
_IN_PLACE = {"__setitem__", "__ipow__", "__iand__", "__ior__"}


def spellings(names: str) -> dict[Any, bool]:
    """Return the functions with these names, each with whether it writes to its first argument.

    A plain name stands for the function, the method or property, and their forms in place.
    """
    found = {}
    for name in names.split():
        prefix, _, stem = name.rpartition(".")
        for owner in _NAMESPACES[prefix]:
            for spelling in (stem, stem + "_"):
                function = getattr(owner, spelling, None)
                if isinstance(function, types.GetSetDescriptorType):
                    function = function.__get__
                if callable(function) and not isinstance(function, type):
                    found[function] = spelling != stem or stem in _IN_PLACE
    return found


def _add(translations: dict[str, Any], **flags: bool) -> None:
    for names, translate in translations.items():
        for name in names.split():
            for function, writes in spellings(name).items():
                TABLE[function] = Entry(name, translate, **flags, writes=writes)


def _same(names: str, module: Any = gd) -> dict[str, Callable[..., Any]]:
    """Return the functions that have the same name here."""
    return {name: getattr(module, name.rpartition(".")[2]) for name in names.split()}


# Elementwise functions of one argument.
_add(
    _same(
        "abs absolute acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan "
        "atanh ceil cos cosh deg2rad exp exp2 expm1 floor log log10 log1p log2 negative rad2deg "
        "reciprocal rsqrt sign sin sinc sinh sqrt square tan tanh trunc special.exp2 "
        "special.expm1 special.log1p special.sinc"
    )
    | _same(
        "digamma erf erfc erfinv i0 special.digamma special.entr special.erf special.erfc "
        "special.erfcx special.erfinv special.expit special.gammaln special.i0 special.i1 "
        "special.log_ndtr special.ndtr special.ndtri special.psi",
        special,
    )
    | {
        "neg": gd.negative,
        "round": lambda input: gd.round(input),
        "sigmoid": special.expit,
        "lgamma": special.gammaln,
        "logit special.logit": lambda input: special.logit(input),
    },
    promotes=True,
)

# Arithmetic.
_add(
    _same("arctan2 atan2 hypot logaddexp maximum minimum fmod remainder")
    | {
        "add": lambda input, other, *, alpha=None: input + f.scaled(other, alpha),
        "sub subtract": lambda input, other, *, alpha=None: input - f.scaled(other, alpha),
        "__rsub__ rsub": lambda input, other: other - input,
        "mul multiply": lambda input, other: input * other,
        "div divide true_divide": lambda input, other: input / other,
        "__rdiv__": lambda input, other: other / input,
        "pow __pow__ __ipow__": lambda input, exponent: input**exponent,
        "__rpow__": lambda input, other: other**input,
        "xlogy special.xlogy": special.xlogy,
        "addcmul": lambda input, a, b, *, value=None: input + f.scaled(a * b, value),
        "addcdiv": lambda input, a, b, *, value=None: input + f.scaled(a / b, value),
        "lerp": lambda input, end, weight: input + weight * (end - input),
        "clamp clip": f.clamp,
        "clamp_min": lambda input, min: f.clamp(input, min),
        "clamp_max": lambda input, max: f.clamp(input, None, max),
    },
    numbers=True,
    promotes=True,
)

# Masks.
_add(
    {
        "eq __eq__": gd.equal,
        "ne not_equal": gd.not_equal,
        "lt less": gd.less,
        "le less_equal": gd.less_equal,
        "gt greater": gd.greater,
        "ge greater_equal": gd.greater_equal,
    },
    numbers=True,
    promotes=True,
    compares=True,
)
_add(
    _same("isfinite isinf isnan logical_and logical_not logical_or logical_xor")
    | {
        "__and__ __iand__": gd.logical_and,
        "__or__ __ior__": gd.logical_or,
        "__invert__": gd.logical_not,
    }
)
_add(
    {
        "torch.where": lambda condition, input, other: gd.where(condition, input, other),
        "Tensor.where": lambda input, condition, other: gd.where(condition, input, other),
        "masked_fill": lambda input, mask, value: gd.where(mask, value, input),
    },
    numbers=True,
)

# Activations, layers and losses.
_add(
    _same(
        "F.gelu F.logsigmoid F.linear F.layer_norm F.cosine_similarity",
        F,
    )
    | {
        "relu F.relu": lambda input, inplace=False: F.relu(input),
        "F.silu": lambda input, inplace=False: F.silu(input),
        "F.mish": lambda input, inplace=False: F.mish(input),
        "F.leaky_relu": f.leaky_relu,
        "F.elu": f.elu,
        "celu F.celu": lambda input, alpha=1.0, inplace=False: alpha * f.elu(input / alpha),
        "selu F.selu": lambda input, inplace=False: f.SELU_SCALE * f.elu(input, f.SELU_ALPHA),
        "F.softplus": f.softplus,
        "F.softsign": lambda input: input / (1 + abs(input)),
        "F.tanhshrink": lambda input: input - gd.tanh(input),
        "F.hardtanh": f.hardtanh,
        "F.relu6": lambda input, inplace=False: f.hardtanh(input, 0.0, 6.0),
        "F.prelu": f.prelu,
        "softmax special.softmax F.softmax": f.along(special.softmax),
        "log_softmax special.log_softmax F.log_softmax": f.along(special.log_softmax),
        "F.normalize": f.normalize,
        "F.batch_norm": f.batch_norm,
        "F.embedding": f.embedding,
        "F.mse_loss": f.loss(lambda error: error * error),
        "F.l1_loss": f.loss(abs),
        "F.huber_loss": f.loss(f.huber),
        "F.smooth_l1_loss": f.loss(
            lambda error, beta: f.huber(error, beta) / beta if beta else abs(error)
        ),
        "F.binary_cross_entropy_with_logits": f.binary_cross_entropy_with_logits,
    }
)

# Reductions.
_add(
    {
        "sum": f.reduction(gd.sum),
        "mean": f.reduction(gd.mean),
        "prod": f.reduction(gd.prod),
        "amax": f.reduction(gd.max),
        "amin": f.reduction(gd.min),
        "logsumexp special.logsumexp": f.reduction(special.logsumexp),
        "max": f.extremum(gd.max, gd.argmax, gd.maximum),
        "min": f.extremum(gd.min, gd.argmin, gd.minimum),
        "var": f.spread(gd.var),
        "std": f.spread(gd.std),
        "norm": f.norm,
        "linalg.norm": f.linalg_norm,
        "linalg.vector_norm": f.vector_norm,
        "cumsum": lambda input, dim, dtype=None: gd.cumsum(input, dim),
        "cumprod": lambda input, dim, dtype=None: gd.cumprod(input, dim),
        "diff": lambda input, n=1, dim=-1: gd.diff(input, n, dim),
        "trace": gd.trace,
    }
)

# Products.
_add(
    {
        "matmul mm bmm mv dot linalg.matmul": gd.matmul,
        "__rmatmul__": lambda input, other: other @ input,
        "addmm baddbmm": lambda input, a, b: input + a @ b,
        "outer": gd.outer,
        "einsum": lambda equation, *operands: gd.einsum(equation, *f.unpacked(operands)),
        "tensordot": lambda a, b, dims=2, out=None: gd.tensordot(a, b, dims),
        "linalg.cross": lambda input, other, dim=-1: gd.cross(input, other, axis=dim),
        "cross": lambda input, other, dim: gd.cross(input, other, axis=dim),
        "linalg.vecdot": lambda x, y, dim=-1: gd.sum(x * y, dim),
        "det linalg.det": gd.linalg.det,
    }
)

# Copies, conversions and constants. The result's dtype is applied to every translation.
_add(
    {
        "clone contiguous detach data to type float double cpu cuda positive": f.unchanged,
        "Tensor.bool": lambda input: input != 0,
        "Tensor.copy_": lambda input, src: gd.broadcast_to(src, input.shape),
        "torch.ones": lambda size, dtype, device: gd.ones(size),
        "torch.zeros": lambda size, dtype, device: gd.zeros(size),
    }
)
TABLE[torch.Tensor.copy_] = TABLE[torch.Tensor.copy_]._replace(writes=True)

# Shapes.
_add(
    {
        "reshape view": lambda input, *sizes, shape=None: gd.reshape(
            input, shape or f.unpacked(sizes)
        ),
        "flatten": f.flatten,
        "ravel": gd.ravel,
        "unflatten": f.unflatten,
        "squeeze": f.squeeze,
        "unsqueeze": lambda input, dim: gd.expand_dims(input, dim),
        "t T": lambda input: gd.transpose(input),
        "mT": gd.matrix_transpose,
        "transpose swapaxes swapdims": lambda input, dim0, dim1: gd.swapaxes(input, dim0, dim1),
        "permute": lambda input, *axes, dims=None: gd.transpose(input, dims or f.unpacked(axes)),
        "movedim moveaxis": gd.moveaxis,
        "expand broadcast_to": f.expand,
        "broadcast_tensors": gd.broadcast_arrays,
        "meshgrid": lambda *x, indexing=None: gd.meshgrid(
            *f.unpacked(x), indexing=indexing or "ij"
        ),
        "repeat tile": lambda input, *counts: gd.tile(input, f.unpacked(counts)),
        "repeat_interleave": f.repeat_interleave,
        "flip": lambda input, *axes, dims=None: gd.flip(input, tuple(dims or f.unpacked(axes))),
        "roll": lambda input, shifts, dims=None: gd.roll(input, shifts, dims),
        "diag": lambda input, diagonal=0: gd.diag(input, diagonal),
        "diagonal": lambda input, offset=0, dim1=0, dim2=1: gd.diagonal(input, offset, dim1, dim2),
        "tril": lambda input, diagonal=0: gd.tril(input, diagonal),
        "triu": lambda input, diagonal=0: gd.triu(input, diagonal),
        "F.pad": f.pad,
        "cat concat concatenate": lambda tensors, dim=0: gd.concat(tensors, dim),
        "stack": lambda tensors, dim=0: gd.stack(tensors, dim),
        "split": f.split,
        "chunk": lambda input, chunks, dim=0: f.split(
            input, math.ceil(input.shape[dim] / chunks), dim
        ),
        "unbind": lambda input, dim=0: gd.unstack(input, axis=dim),
    }
    | _same("hstack vstack column_stack")
)

# Indexing.
_add(
    {
        "__getitem__": f.get_item,
        "__setitem__": f.set_item,
        "select": lambda input, dim, index: f.along_axis(input, dim, index),
        "narrow": f.narrow,
        "index_select": lambda input, dim, index: gd.take(input, gd.reshape(index, (-1,)), dim),
        "index_add": lambda input, dim, index, source, *, alpha=1: gd.index_add(
            input, dim, index, source, alpha=alpha
        ),
        "gather": f.gather,
        "scatter_add": f.scatter_add,
    }
)

# These change a tensor's shape or history, and not its values.
for _name in ("detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"):
    for _function in spellings(_name):
        del TABLE[_function]
