"""Windows that slide along the last axes, as convolutions and pooling use them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from gradatim import primitives as p
from gradatim.core.operator import emit
from gradatim.core.tensor import Tensor
from gradatim.ir.sizes import unguarded
from gradatim.ops.axes import normal_shape, part
from gradatim.ops.comparison import where
from gradatim.ops.creation import ones

Sizes: TypeAlias = int | Sequence[int]


def per_axis(name: str, what: str, value: Sizes, axes: int, least: int = 1) -> tuple[int, ...]:
    """Return `value`, which is one integer or one for each of the `axes`, as the latter."""
    sizes = normal_shape(name, value)
    if len(sizes) not in (1, axes) or min(sizes) < least:
        raise ValueError(
            f"{name}: {what} must be 1 or {axes} integers of at least {least}, got {value}."
        )
    return sizes * (axes // len(sizes))


class Sliding(NamedTuple):
    """How a window moves along one axis, which has `before` and `after` entries of padding."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def places(self, length: int) -> int:
        """Return how many windows fit along an axis of `length`."""
        return (length + self.before + self.after - self.reach) // self.stride + 1

    def length(self, places: int) -> int:
        """Return the length of the shortest axis along which so many windows fit."""
        return (places - 1) * self.stride + self.reach - self.before - self.after

    def overhanging(self, length: int) -> "Sliding":
        """Return this with padding for a last window that only starts inside the axis."""
        missing = -(length + self.before + self.after - self.reach) % self.stride
        longer = self._replace(after=self.after + missing)
        return longer if (longer.places(length) - 1) * self.stride < length + self.before else self

    def taps(self, x: Tensor, axis: int, fill: float = 0) -> list[Tensor]:
        """Return the first entry of every window along `axis`, then the second, and so on."""
        length, axis = x.shape[axis], axis % x.ndim

        def padded(inside: Tensor) -> Tensor:
            shape = p.resized(x.shape, axis, length + self.before + self.after)
            return emit(p.pad, inside, window=p.band(shape, axis, self.before, length), shape=shape)

        source = padded(x)
        if fill and (self.before or self.after):
            source = where(padded(ones(x.shape, "bool")), source, fill)
        places = self.places(length)
        step = 1 if places == 1 else self.stride
        return [part(source, axis, k * self.dilation, places, step) for k in range(self.size)]

    def overlapped(self, taps: Sequence[Tensor], axis: int, length: int) -> Tensor:
        """Return the transpose of `taps`: add each to where it lies on an axis of `length`."""
        places, axis = taps[0].shape[axis], axis % taps[0].ndim
        shape = p.resized(taps[0].shape, axis, length + self.before + self.after)
        step = 1 if places == 1 else self.stride
        first, *others = (
            emit(p.pad, x, window=p.band(shape, axis, k * self.dilation, places, step), shape=shape)
            for k, x in enumerate(taps)
        )
        return part(sum(others, first), axis, self.before, length)


def check_images(name: str, x: Tensor, slidings: Sequence[Sliding]) -> None:
    """Require channels, perhaps a batch, and room for a window along each axis after them."""
    axes = len(slidings)
    if x.ndim - axes not in (1, 2):
        raise ValueError(
            f"{name}: expected {axes + 2} axes (batch, channels, ...) or {axes + 1} without the "
            f"batch, got the shape {x.shape}."
        )
    places = [s.places(length) for s, length in zip(slidings, x.shape[-axes:], strict=True)]
    if any(not unguarded(count) and count < 1 for count in places):
        raise ValueError(
            f"{name}: a window of {tuple(s.reach for s in slidings)} doesn't fit in the shape "
            f"{x.shape}, even with its padding."
        )
