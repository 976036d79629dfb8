"""The next value of a carry that native code changes in place."""

from gradatim import primitives as p
from gradatim.ir import Type


class Update(p.Primitive):
    """`x` with `lines`, of shape (before, keys, after), at `keys` along its middle axis.

    It is only ever a body's output for the carry `x`, and the loop applies it after the step.
    """

    def result_type(self, x: Type, lines: Type, keys: Type) -> Type:
        return x


UPDATE = Update("update")
