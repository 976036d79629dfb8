"""Every operator that is `gd.<name>`: the names in the `__all__` of each family."""

from gradatim.ops.aliases import *
from gradatim.ops.arithmetic import *
from gradatim.ops.bitwise import *
from gradatim.ops.comparison import *
from gradatim.ops.complex_parts import *
from gradatim.ops.creation import *
from gradatim.ops.cumulative import *
from gradatim.ops.data_types import *
from gradatim.ops.diagonals import *
from gradatim.ops.distances import *
from gradatim.ops.einsum import *
from gradatim.ops.elementary import *
from gradatim.ops.extrema import *
from gradatim.ops.interpolation import *
from gradatim.ops.joining import *
from gradatim.ops.manipulation import *
from gradatim.ops.products import *
from gradatim.ops.quantiles import *
from gradatim.ops.reduction import *
from gradatim.ops.repeating import *
from gradatim.ops.rounding import *
from gradatim.ops.searching import *
from gradatim.ops.selection import *
from gradatim.ops.sorting import *
from gradatim.ops.statistics import *
from gradatim.ops.trigonometry import *
