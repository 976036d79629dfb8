"""`scan`, `fori_loop` and `while_loop`: record one step, and make a loop of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradatim.control.loops import LOOP
from gradatim.control.structure import Carry, Loop
from gradatim.core.context import user_line
from gradatim.core.conversion import as_tensor
from gradatim.core.floats import TracedFloat
from gradatim.core.tensor import Tensor
from gradatim.eager.walk import identified
from gradatim.func import draws
from gradatim.func.arguments import NUMBERS, Function, check_count, check_function, describe, sketch
from gradatim.func.bodies import (
    Recorded,
    converted,
    dtype_of,
    is_weak,
    leaf_tensor,
    place,
    run,
    write_back,
)
from gradatim.func.subtrace import Input, Subtrace
from gradatim.ir import Array, Node, Type, array_type, placeholder, rebuild
from gradatim.ir.sizes import Size, unguarded
from gradatim.ops.arithmetic import positive
from gradatim.ops.operands import common_size
from gradatim.tracing.trees import flatten

_VARIES = "changes from step to step"


def scan(
    f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, or `length` times.

    Return the last carry, and the `y`s stacked. Each may be a nest. `f` is called only once.

    >>> total, sums = gd.func.scan(lambda total, x: (total + x, total), 0.0, gd.arange(4.0))
    >>> total.item(), sums.tolist()
    (6.0, [0.0, 0.0, 1.0, 3.0])
    """
    check_function("scan", f)
    leaves, structure = flatten(xs)
    stacks = [as_tensor(leaf_tensor("scan", "xs", leaf)) for leaf in leaves]
    length = _length(stacks, length)
    step = _Step("scan", init)

    def body(carry: Any) -> tuple[Any, Any]:
        pair = f(carry, structure.unflatten(slices))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"scan: f must return a pair (carry, y), got {describe(pair)}.")
        return pair[0], pair[1]

    slices = step.slices([identified(x, (length, *x.shape[1:])) for x in stacks])
    return step.loop(body, length, bool(reverse))


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any) -> Any:
    """Run `value = body_fun(i, value)` for `i` from `lower` up to but not including `upper`.

    The bounds may be traced. `i` is an integer tensor.

    >>> gd.func.fori_loop(1, 5, lambda i, product: product * i, 1).item()
    24
    """
    check_function("fori_loop", body_fun)
    first, end = (_bound(what, x) for what, x in (("lower", lower), ("upper", upper)))
    step = _Step("fori_loop", init_val)
    index = step.counter(first)
    fixed = all(isinstance(x, int | np.integer | Size) and not unguarded(x) for x in (lower, upper))
    if not fixed:
        return step.loop(lambda x: (body_fun(index, x), None), None, test=lambda _: index < end)[0]
    start, stop = (x if isinstance(x, Size) else int(x) for x in (lower, upper))
    return step.loop(lambda x: (body_fun(index, x), None), max(stop - start, 0))[0]


def while_loop(
    cond_fun: Function, body_fun: Function, init_val: Any, max_steps: int | None = None
) -> Any:
    """Run `value = body_fun(value)` while `cond_fun(value)` is true.

    If it is still true after `max_steps`, raise `RuntimeError`. Reverse mode needs no such bound.

    >>> gd.func.grad(lambda x: gd.func.while_loop(lambda x: x < 1, lambda x: 2 * x, x))(0.3).item()
    4.0
    """
    check_function("while_loop", cond_fun)
    check_function("while_loop", body_fun)
    if max_steps is not None:
        max_steps = int(max_steps) if isinstance(max_steps, Size) else max_steps
        check_count("while_loop", "max_steps", max_steps, 0)
        max_steps = int(max_steps)
    step = _Step("while_loop", init_val)
    with contextlib.suppress(_TestPrints):
        return step.loop(lambda x: (body_fun(x), None), max_steps, test=cond_fun)[0]

    def tested(value: Any) -> tuple[Any, Any]:
        return value, cond_fun(value)

    return while_loop(
        lambda x: x[1], lambda x: tested(body_fun(x[0])), tested(init_val), max_steps
    )[0]


class _TestPrints(Exception):
    """`cond_fun` calls `gd.print`, so it must run in its turn, at the end of the body."""


def _bound(what: str, value: Any) -> Tensor:
    tensor = leaf_tensor("fori_loop", what, value)
    if tensor.ndim or tensor.dtype.kind not in "iu":
        raise TypeError(f"fori_loop: {what} must be one integer, got {tensor._type}.")
    return tensor.astype("int64")


def _length(stacks: Sequence[Tensor], given: Any) -> int:
    if any(not x.ndim for x in stacks):
        raise ValueError("scan: each array in xs needs a first axis to go along, but one has none.")
    sizes: list[Any] = [x.shape[0] for x in stacks]
    if given is not None:
        if not isinstance(given, Size):
            check_count("scan", "length", given, 0)
        sizes.append(given if isinstance(given, Size) else int(given))
    if not sizes:
        raise ValueError("scan: give xs, or the number of steps as length.")
    if (size := common_size(sizes)) is None:
        raise ValueError(f"scan: the first axes of xs, and length, must agree. Got {sizes}.")
    return size


class _Step:
    """The record of one step of a loop."""

    def __init__(self, name: str, init: Any) -> None:
        self._name = name
        self._trace = Subtrace(name, draw=self._draw, unknown=_VARIES)
        self._leaves, self._structure = flatten(init)
        self._inits = [leaf_tensor(name, "the initial value", leaf) for leaf in self._leaves]
        self._carried = [self._take(init) for init in self._inits]
        #: The carries that the user's function doesn't return, each with its next value.
        self._counters: dict[Input, Tensor] = {}
        self._xs: list[Input] = []

    def _take(self, outer: Tensor, batched: bool = False) -> tuple[Input, Tensor]:
        """Any carry may come to need a derivative at a later step."""
        input, local = self._trace.take(outer, outer._type.inexact, batched)
        input.varies = True
        return input, local

    def slices(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """Return what stands for one step's part of each stack."""
        taken = [self._take(stack._local(), batched=True) for stack in stacks]
        self._xs = [input for input, _ in taken]
        with self._trace.recording():
            return [positive(local) for _, local in taken]

    def counter(self, first: Tensor, stride: int = 1) -> Tensor:
        """Return an integer that starts at `first` and grows at each step."""
        input, local = self._take(first._local())
        with self._trace.inside():
            self._counters[input] = local + stride
        return local

    def _draw(self, supply: Callable[..., Array], type: Type) -> Tensor:
        with self._trace.outside():
            key = self.counter(draws.new_key(), draws.GOLDEN)
        return draws.drawn(key, supply, type)

    def _carry(self) -> Any:
        """Return copies, which the function may write to. A Python float still promotes as one."""
        copies = [local.copy() for _, local in self._carried]
        for copy, leaf in zip(copies, self._leaves, strict=True):
            if is_weak(leaf) and copy._type.inexact:
                copy.__class__ = TracedFloat
        return self._structure.unflatten(copies)

    def loop(
        self,
        body: Callable[[Any], tuple[Any, Any]],
        length: int | None,
        reverse: bool = False,
        test: Function | None = None,
    ) -> tuple[Any, Any]:
        """Run the loop. Return its last carry and its stacks."""
        name, trace = self._name, self._trace
        flags = [self._flag(test)] if test else []
        with trace.recording(may_write=True):
            carry, y = body(self._carry())
            leaves = self._leaves_of(carry)
            updates = [self._update(index, leaf) for index, leaf in enumerate(leaves)]
            y_leaves, y_structure = flatten(y)
            ys = [
                as_tensor(leaf if is_weak(leaf) else leaf_tensor(name, "y", leaf))
                for leaf in y_leaves
            ]
        if any(map(trace.was_read, trace.written)):
            raise TypeError(
                f"{user_line()}: under {name}, Python reads the value of a tensor that each step "
                "writes to. Compute with gd's operators, and branch with gd.func.cond."
            )
        counters = list(self._counters.values())
        recorded = Recorded(trace, [*updates, *counters, *flags, *ys]).require_a_graph()
        inputs = [*[input for input, _ in self._carried], *self._counters, *recorded.writes]
        count = len(updates) + len(counters)
        outputs = [*recorded.outputs[:count], *recorded.writes.values()]
        # The function saw a Python float in double precision. What it made of that is carried.
        dtypes = [
            self._dtype(*args)
            for args in zip(self._leaves, self._inits, leaves, updates, strict=True)
        ]
        dtypes += [input.node.dtype for input in inputs[len(dtypes) :]]
        own = [
            placeholder(array_type(x.node.shape, d)) for x, d in zip(inputs, dtypes, strict=True)
        ]
        known = {
            recorded.node(x): converted(c, x.node.dtype) for x, c in zip(inputs, own, strict=True)
        }
        outputs = rebuild([*outputs, *recorded.outputs[count:]], known=known)
        sources = {x: placeholder(x.outer._type) for x in (*inputs, *self._xs, *recorded.inputs)}

        loop = Loop(LOOP, length, bool(test), ys=outputs[len(inputs) + len(flags) :])
        loop.xs = {recorded.node(x): sources[x] for x in self._xs}
        varying = {*inputs, *self._xs}
        loop.consts = {recorded.node(x): sources[x] for x in recorded.inputs if x not in varying}
        loop.carries = [
            Carry(c, converted(sources[x], c.dtype), converted(output, c.dtype), reverse)
            for x, c, output in zip(inputs, own, outputs, strict=False)
        ]
        if test:
            loop.carries.insert(0, _running(loop, outputs[len(inputs)]))
        operands = {node: input.outer for input, node in sources.items()}
        results = run(name, operands, loop.results()[len(flags) :])
        write_back([outer for outer, _ in trace.writes], results[count : len(inputs)])
        last = self._structure.unflatten(results[: len(updates)])
        return last, y_structure.unflatten(results[len(inputs) :])

    def _flag(self, test: Function) -> Tensor:
        with self._trace.recording(may_write=True):
            flag = leaf_tensor(self._name, "the result of cond_fun", test(self._carry()))
        if written := [x for outer, x in self._trace.writes if outer is not self._trace.token]:
            raise self._trace.refusal(written[0], "in cond_fun. Do that in body_fun")
        if flag.ndim or flag.dtype.kind != "b":
            raise TypeError(
                f"{self._name}: cond_fun must return one boolean, got {flag._type}. Reduce it with "
                "gd.any or gd.all, or use vmap to give each example a loop of its own."
            )
        if self._trace.token is not None:
            raise _TestPrints
        return flag

    def _leaves_of(self, carry: Any) -> list[Any]:
        try:
            return list(self._structure.flatten_up_to(carry))
        except ValueError:
            raise TypeError(
                f"{self._name}: the carry is nested as {sketch(self._structure)} at first, but a "
                f"step returns {sketch(flatten(carry)[1])}."
            ) from None

    def _update(self, index: int, leaf: Any) -> Tensor:
        """Return the next value of one carry, if it has the type of the first."""
        first, init = self._leaves[index], self._inits[index]

        def where() -> str:
            # Only for an error, since it takes time in proportion to the whole carry.
            return place("carry", self._structure, index)

        what = "the carry" if isinstance(leaf, NUMBERS) else where()
        update = identified(leaf_tensor(self._name, what, leaf), init.shape)
        dtype = self._dtype(first, init, leaf, update)
        # The function has already seen a Python integer as an int64.
        start = dtype_of(first, init, dtype) if init._type.inexact else init.dtype
        same = dtype == start == dtype_of(leaf, update, dtype) and dtype.kind == init.dtype.kind
        if not same or update.shape != init.shape:
            raise TypeError(
                f"{self._name}: {where()} is {init._type} at first, but a step makes it "
                f"{update._type}. A carry must keep its shape and dtype: start it with those that "
                "it will have (0.0 for 0, gd.zeros_like for a number), or convert it with astype."
            )
        return update

    @staticmethod
    def _dtype(first: Any, init: Tensor, leaf: Any, update: Tensor) -> Any:
        return dtype_of(leaf, update) if is_weak(first) and init._type.inexact else init.dtype


def _running(loop: Loop, flag: Node) -> Carry:
    """Return the carry that holds `flag` for the values with which the next step would start."""
    (first,) = rebuild([flag], known=loop.consts | {c.input: c.init for c in loop.carries})
    (following,) = rebuild([flag], known={c.input: c.output for c in loop.carries})
    return Carry(placeholder(flag.type), first, following, False)
