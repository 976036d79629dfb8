"""Networks."""

import typing as _typing

from gradatim.core import foreign as _foreign
from gradatim.nn import functional, init
from gradatim.nn.convolution import Conv1d, Conv2d
from gradatim.nn.layers import MLP, Embedding, FourierFeatures, Linear
from gradatim.nn.module import Module, Parameter
from gradatim.nn.normalization import BatchNorm, LayerNorm
from gradatim.nn.sequential import Sequential
from gradatim.nn.stateless import (
    ELU,
    GELU,
    AvgPool2d,
    Dropout,
    Flatten,
    Identity,
    LeakyReLU,
    LogSoftmax,
    MaxPool2d,
    Mish,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)

__all__ = [
    "ELU",
    "GELU",
    "MLP",
    "AvgPool2d",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "FourierFeatures",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "Mish",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "functional",
    "init",
]

_REMEDIES = {
    "BatchNorm1d BatchNorm2d": "Use gd.nn.BatchNorm.",
    "CrossEntropyLoss L1Loss MSELoss": "The losses are functions, in gd.nn.functional.",
    "Layer": "Use gd.nn.Module.",
    "LayerList ModuleDict ModuleList ParameterList": "Use a plain list or dict.",
}

if not _typing.TYPE_CHECKING:  # Type checkers would accept any name.
    __getattr__ = _foreign.module_lacks(__name__, _REMEDIES)
