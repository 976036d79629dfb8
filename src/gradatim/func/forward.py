"""Forward mode, to any order: `jvp`, `linearize`, `hvp`, `taylor` and `derivative`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradatim.core.context import Setting, in_vmap
from gradatim.core.tensor import Tensor
from gradatim.func.arguments import (
    Function,
    check_count,
    check_function,
    describe,
    floats_of,
    matching,
)
from gradatim.func.mapping import vmap
from gradatim.func.recording import Recording
from gradatim.func.reverse import grad
from gradatim.ir.limits import check_order
from gradatim.ops.creation import ones_like


def _record(
    name: str, f: Function, primals: Sequence[Any], has_aux: bool = False
) -> tuple[Recording, Callable[[Sequence[Any]], list[Tensor]]]:
    """Return `f` recorded at `primals`, and the function that checks and flattens tangents."""
    check_function(name, f)
    leaves, structure = floats_of(name, "a primal", tuple(primals))
    types = [leaf._type for leaf in leaves]
    recording = Recording(name, lambda xs: f(*structure.unflatten(xs)), leaves, has_aux)
    return recording, lambda given: matching(name, "the tangents", tuple(given), structure, types)


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `fun(*primals)` and its derivative along `tangents`, then `aux` with `has_aux`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            "jvp: primals and tangents must be tuples with an entry for each argument, got "
            f"{describe(primals)} and {describe(tangents)}. Write (x,) for one argument."
        )
    recording, flat = _record("jvp", fun, primals, has_aux)
    values, slopes = recording.along(flat(tangents), 1)
    returned = recording.returned
    pair = returned.output(values), returned.output(slopes)
    return (*pair, returned.aux(values)) if has_aux else pair


def linearize(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `(output, push_forward)`, followed by `aux` with `has_aux`.

    `push_forward(*tangents)` gives the derivative along `tangents`, without calling `fun` again.
    """
    recording, flat = _record("linearize", fun, primals, has_aux)
    returned, values = recording.returned, recording.values()

    def push_forward(*tangents: Any) -> Any:
        return returned.output(recording.along(flat(tangents), 1)[1])

    return returned.output(values), push_forward, *([returned.aux(values)] if has_aux else [])


def hvp(f: Function, x: Any, v: Any) -> Any:
    """Return the Hessian of the scalar function `f` at `x`, times `v`."""
    check_function("hvp", f)
    recording, flat = _record("hvp", grad(f), [x])
    return recording.returned.output(recording.along(flat([v]), 1)[1])


def taylor(f: Function, x: Any, order: int, direction: Any = None) -> list[Any]:
    """Return `[f(x), f'(x), ...]`: the derivatives up to `order` along `direction`, or ones."""
    check_count("taylor", "order", order, 0)
    check_order("taylor", order)
    recording, flat = _record("taylor", f, [x])
    if direction is None:
        velocities = [ones_like(leaf) for leaf in floats_of("taylor", "x", x)[0]]
    else:
        velocities = flat([direction])
    return [recording.returned.output(level) for level in recording.along(velocities, order)]


def derivative(f: Function, order: int = 1) -> Function:
    """Return the derivative of this `order` of `f`, a function from a scalar to a scalar.

    The new function applies it to each entry of its first argument, and passes on the others.
    An `f` that refuses a scalar, like a network of one input, may instead take the whole array
    and treat each entry apart. One that mixes the entries of an array, like `softmax`, raises.
    """
    check_function("derivative", f)
    check_count("derivative", "order", order, 0)
    check_order("derivative", order)

    @functools.wraps(f, updated=())
    def at_each_entry(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        mapped, along_axes = in_vmap.get(), False

        def record(point: Tensor, repeat: bool = False) -> Recording:
            # The `vmap` below is not the user's: all the entries are to share a new layer.
            with Setting(in_vmap, mapped):
                return Recording(
                    "derivative", lambda xs: f(*xs, *args, **kwargs), [point], repeat=repeat
                )

        def at(point: Tensor) -> Tensor:
            nonlocal along_axes
            recording = record(point)
            along_axes = recording.works_along_one_entry()
            value = recording.returned.output(recording.returned.outputs)
            if not isinstance(value, Tensor) or value.size != 1:
                raise TypeError(
                    f"derivative: the function must return a scalar, got {describe(value)}. "
                    "Use taylor for a function with several outputs."
                )
            return recording.along([ones_like(point)], order)[-1][0].reshape(())

        leaves, structure = floats_of("derivative", "the argument", x)
        if not structure.is_leaf():
            raise TypeError(f"derivative: expected a tensor, array or float, got {describe(x)}.")
        (x,) = leaves
        if not x.ndim:
            return at(x)
        try:
            result = vmap(at)(x.reshape(x.size)).reshape(x.shape)
        except (TypeError, ValueError, IndexError):
            # If the whole array won't do either, the first complaint is the one to hear.
            with contextlib.suppress(TypeError, ValueError, IndexError):
                whole = record(x)
                if whole.is_elementwise():
                    return whole.along([ones_like(x)], order)[-1][0]
            raise
        # To `softmax` or `x - x.mean()` a scalar is an array of one entry, so they are constant.
        mixes = False
        with contextlib.suppress(TypeError, ValueError, IndexError):
            mixes = along_axes and record(x, repeat=True).mixes_entries()
        if mixes:
            raise ValueError(
                f"derivative: the function mixes the entries of its argument ({x._type}), so they "
                "have no derivatives of their own. Use jacobian or jvp. To apply it to one entry "
                "at a time, use vmap(derivative(f))."
            )
        return result

    return at_each_entry
