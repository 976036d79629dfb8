"""Special functions of real arguments, with SciPy's names and signatures."""

import typing as _typing

from gradatim.core import exports as _exports
from gradatim.ops.trigonometry import sinc as sinc
from gradatim.special.classical import *
from gradatim.special.harmonics import *
from gradatim.special.information import *
from gradatim.special.log_sums import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(_exports.exported(globals()))
