"""The functions that networks are made of, with PyTorch's signatures."""

import typing as _typing

from gradatim.core import exports as _exports
from gradatim.nn.functional.activations import *
from gradatim.nn.functional.attention import *
from gradatim.nn.functional.convolution import *
from gradatim.nn.functional.dense import *
from gradatim.nn.functional.losses import *
from gradatim.nn.functional.normalization import *
from gradatim.nn.functional.pooling import *
from gradatim.nn.functional.resampling import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(_exports.exported(globals()))
