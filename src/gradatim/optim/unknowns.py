"""The parameters that can move, as one float64 vector."""

import itertools
from collections.abc import Sequence

import numpy as np

from gradatim.core.context import no_grad
from gradatim.core.dtypes import real_of
from gradatim.core.tensor import Tensor
from gradatim.ir import Array
from gradatim.optim.parts import count


class Unknowns:
    """A complex entry takes two places: its real part, then its imaginary part."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params = list(params)
        ends = [0, *itertools.accumulate(map(count, params))]
        self.size = ends[-1]
        self.spans = [slice(*span) for span in itertools.pairwise(ends)]

    def position(self, length: int = 0) -> Array:
        """Return the parameters' present values, padded with zeros to `length`."""
        x = np.zeros(max(self.size, length))
        for parameter, span in zip(self.params, self.spans, strict=True):
            x[span] = parameter.numpy().reshape(-1).view(real_of(parameter.dtype))
        return x

    def rounded(self, x: Array) -> Array:
        """Round `x` in place to the parameters' dtypes, and return it."""
        for parameter, span in zip(self.params, self.spans, strict=True):
            if (real := real_of(parameter.dtype)) != x.dtype:
                with np.errstate(over="ignore"):
                    x[span] = x[span].astype(real)
        return x

    @no_grad
    def move_to(self, x: Array) -> Array:
        """Round `x` in place, give it to the parameters, and return it."""
        self.rounded(x)
        for parameter, span in zip(self.params, self.spans, strict=True):
            entries = x[span].astype(real_of(parameter.dtype))
            # One that stays keeps its copy on a device.
            if entries.tobytes() != parameter._value.tobytes():
                parameter.copy_(entries.view(parameter.dtype).reshape(parameter.shape))
        return x
