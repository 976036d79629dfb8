"""JAX as an engine: XLA compiles the planned program."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradatim import primitives as p
from gradatim.backends.corrections import whole_or_nan
from gradatim.backends.engine import Engine, Namespace, OnDevice, ascending
from gradatim.backends.hosted import on_the_host
from gradatim.backends.special import add_special
from gradatim.compiler.rewrite.indices import IndexChecks, harmless_indices
from gradatim.control.loops import LOOP
from gradatim.control.passes import has_several_sweeps
from gradatim.extras import import_extra
from gradatim.ir import Array, Graph, Node, Shape
from gradatim.ir.bodies import bodies_in
from gradatim.primitives.linalg.series import expm

jax = import_extra("jax", "backend='jax'")
jnp = jax.numpy
# It sets the option for this thread and this block alone. Before 0.8 it was experimental.
_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


@contextlib.contextmanager
def _as_numpy_computes() -> Iterator[None]:
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def _pad(x: Any, *, window: p.Window, shape: Shape) -> Any:
    spans, flipped = ascending(window)
    margins = [
        (start, size - start - (count - 1) * step - 1, step - 1)
        for (start, count, step), size in zip(spans, shape, strict=True)
    ]
    return jax.lax.pad(jnp.flip(x, flipped), jnp.zeros((), x.dtype), margins)


def _index_add(x: Any, axis: int, index: Any, values: Any) -> Any:
    target = x.at[(*[slice(None)] * axis, index)]
    return target.max(values) if x.dtype == bool else target.add(values)


def _contract(a: Any, b: Any, *, left: Sequence[int], right: Sequence[int]) -> Any:
    # XLA picks the layouts, which it can't do once the product is spelled with reshapes.
    shift = -min(*left, *right, 0)
    kept = range(shift, shift + max(*left, *right, -1) + 1)
    return jnp.einsum(a, [i + shift for i in left], b, [i + shift for i in right], list(kept))


def _solve(a: Any, b: Any) -> Any:
    return whole_or_nan(jnp, jnp.linalg.solve(a, b), jnp.isfinite(b).all((-2, -1), keepdims=True))


def _sinh(x: Any) -> Any:
    if x.dtype.kind != "c":
        return jnp.sinh(x)
    # XLA's complex sinh cancels near zero. Its sine, with the parts exchanged, doesn't.
    sine = jnp.sin(jax.lax.complex(x.imag, x.real))
    return jax.lax.complex(sine.imag, sine.real)


def _over_power(x: Any, y: Any, *, order: int) -> Any:
    y = jnp.where((x == 0) & (y <= 0), jnp.ones_like(y), y)
    for _ in range(order):
        x = jax.lax.optimization_barrier(x / y)
    return x


def _namespace() -> Namespace:
    from jax.scipy import special

    matrices = Namespace(
        jnp.linalg, cholesky=lambda a: whole_or_nan(jnp, jnp.linalg.cholesky(a)), solve=_solve
    )
    xp = Namespace(
        jnp, index_add=_index_add, linalg=matrices, segment_max=jax.ops.segment_max, sinh=_sinh
    )
    return add_special(xp, special, "gamma")


class Jax(Engine):
    name = "jax"

    def __init__(self, device: Any) -> None:
        self.device = device
        self.xp = _namespace()
        self.rules = {
            "complex_p": jax.lax.complex,
            "contract_p": _contract,
            # JAX's own exponential halves too seldom, and loses up to seven digits.
            "expm_p": functools.partial(expm.by_series, self.xp, loop=jax.lax.fori_loop),
            "over_power_p": _over_power,
            "pad_p": _pad,
        }

    def lowers(self, node: Node) -> bool:
        if not isinstance(node.op, p.ControlFlow) or has_several_sweeps(node):
            return False
        # XLA can't raise from inside a loop, as a limit or an index may have to.
        limited = node.params.get("conditional") and node.params["length"] is not None
        bodies = bodies_in(node.params)
        hosted = (on_the_host(b.nodes, self.lowers, scalars=False) for b in bodies)
        return not (limited or any(hosted) or any(IndexChecks(b).any for b in bodies))

    def _switch(self, node: Node, args: Sequence[Any]) -> Any:
        branches = [self._body(body) for body in node.params["branches"]]
        # Without the barrier, XLA would merge a checkpoint with its forward pass.
        return jax.lax.switch(args[0], branches, *jax.lax.optimization_barrier(args))

    def _loop(self, node: Node, args: Sequence[Any]) -> Any:
        params, body = node.params, self._body(node.params["body"])
        first, count = params["consts"], len(params["reverse"])
        consts, inits, xs = args[:first], list(args[first : first + count]), args[first + count :]
        if params["conditional"]:
            return jax.lax.while_loop(lambda c: c[0], lambda c: body(*consts, *c), inits)

        def step(carries: Any, x: Any) -> Any:
            outputs = body(*consts, *carries, *x)
            return outputs[:count], outputs[count:]

        finals, ys = jax.lax.scan(step, inits, xs, params["length"], any(params["reverse"]))
        return [*finals, *ys]

    def _body(self, body: Graph) -> Any:
        return self._evaluator(Graph(body.inputs, tuple(harmless_indices(body.outputs))))

    def apply(self, node: Node, args: Sequence[Any]) -> Any:
        if isinstance(node.op, p.ControlFlow):
            return (self._loop if node.op is LOOP else self._switch)(node, args)
        if node.op is p.div and any(arg.op is p.div for arg in node.args):
            # XLA would make a / (b * c) of a / b / c, and the product may overflow.
            args = jax.lax.optimization_barrier(args)
        return super().apply(node, args)

    def put(self, array: Array) -> Any:
        # JAX may read the memory that it is given later, or keep it.
        with _x64(True):
            return jax.device_put(np.array(array), self.device)

    def get(self, array: Any) -> Array:
        return np.asarray(array)

    def prepared(self, evaluate: OnDevice, graph: Graph) -> OnDevice:
        place = jax.sharding.SingleDeviceSharding(self.device)
        with _x64(True), _as_numpy_computes():
            types = [jax.ShapeDtypeStruct(n.shape, n.dtype, sharding=place) for n in graph.inputs]
            executable = jax.jit(evaluate, out_shardings=place).lower(*types).compile()

        def run(*arrays: Any) -> Any:
            with _x64(True):
                return executable(*arrays)

        return run


_engine = functools.cache(Jax)


def engine_on(device: Any) -> Engine:
    """Return the engine for a `jax.Device`, a name such as "cpu" or "cuda:1", or the default."""
    if isinstance(device, jax.Device):
        return _engine(device)
    try:
        if device is None and (default := jax.config.jax_default_device) is not None:
            return engine_on(default)
        platform, _, index = ("" if device is None else str(device)).partition(":")
        return _engine(jax.local_devices(backend=platform or None)[int(index or 0)])
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(
            f"The jax backend has no device {device!r} ({error}). JAX has {jax.local_devices()}."
        ) from None
