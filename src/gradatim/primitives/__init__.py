"""The few operations that everything else is made of, one declaration each."""

from gradatim.primitives.base import *
from gradatim.primitives.complex_parts import *
from gradatim.primitives.contraction import *
from gradatim.primitives.elementwise import *
from gradatim.primitives.fourier import *
from gradatim.primitives.gathering import *
from gradatim.primitives.higher_order import *
from gradatim.primitives.linalg import *
from gradatim.primitives.logic import *
from gradatim.primitives.logistic_family import *
from gradatim.primitives.ordering import *
from gradatim.primitives.piecewise import *
from gradatim.primitives.reductions import *
from gradatim.primitives.removable import *
from gradatim.primitives.scans import *
from gradatim.primitives.sizes import *
from gradatim.primitives.special import *
from gradatim.primitives.structural import *
from gradatim.primitives.structured_solves import *
from gradatim.primitives.transcendental import *
from gradatim.primitives.trigonometric import *
from gradatim.primitives.tuples import *
from gradatim.primitives.windows import *

#: Each primitive that a program can show or a file can hold.
BY_NAME = {op.name: op for op in list(globals().values()) if isinstance(op, Primitive)}
del BY_NAME[variable.name]
