"""The ways to run a program. Each is a function from a program to its results, as arrays."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
from operator_harness.executions import EXECUTIONS

import gradatim as gd
from gradatim.compiler import program as native
from gradatim.compiler.run import machine
from gradatim.compiler.target import host


def _static_grad(outputs, inputs, seeds=None, create_graph=False, no_grad_vars=None, **_):
    found = gd.static.gradients(outputs, inputs, seeds, no_grad_vars)
    return found if create_graph else gd.func.stop_gradient(found)


def _executed(name, program, **names):
    function = program.function(**names)
    return EXECUTIONS[name].run(lambda inputs: function(*inputs), [*program.arrays().values()])


def _tiled(vector_bytes, registers, l2_bytes, program):
    """Run natively in the tile shapes of another processor. LLVM splits or joins the vectors."""
    target = dataclasses.replace(host(), l2_bytes=l2_bytes)
    vars(target).update(vector_bytes=vector_bytes, registers=registers)
    with mock.patch.object(native, "host", lambda: target):
        return _executed("native", program)


def _hastily(program):
    """Run natively with LLVM's optimiser off, which generates the code in a quarter of the time."""
    # A target of its own keeps this code apart from what other programs share.
    target = host()
    with mock.patch.dict(machine._CODE_OPTIONS, opt=0):
        return _tiled(target.vector_bytes, target.registers, target.l2_bytes + 1, program)


def _with_any_rows(program):
    """Record with `None` for the row counts. Operators may refuse that, but not be wrong."""
    feed = program.arrays()
    static = gd.static.Program()
    with gd.static.program_guard(static):
        shapes = {n: [None, *x.shape[1:]] if n[0] == "x" else x.shape for n, x in feed.items()}
        inputs = [gd.static.data(n, shapes[n], x.dtype) for n, x in feed.items()]
        results = program.function()(*inputs)
    values = iter(gd.static.Executor("numpy").run(static, feed, gd.tree.leaves(results)))
    return gd.tree.map(lambda _: next(values), results)


def _from_outside(program):
    """Compile all but the last gradient, which is then taken through the compiled function."""
    *_, (last, text) = program.values.items()
    if not text.startswith("grad(") or "no_grad_vars" in text or last not in program.results:
        return _executed("numpy", program)
    inner = {name: text for name, text in program.values.items() if name != last}
    scope = {
        name: gd.to_tensor(array, stop_gradient=name not in program.trainable)
        for name, array in program.arrays().items()
    }
    inner = dataclasses.replace(program, trainable=(), values=inner, results=tuple(inner))
    scope |= zip(inner.results, gd.jit(inner.function(), "numpy")(*scope.values()), strict=True)
    outer = dataclasses.replace(program, inputs=scope, trainable=(), values={last: text})
    return gd.tree.map(lambda y: y.numpy(), outer.function()(*scope.values()))


def _lengthened(arrays, extra):
    """Return the inputs with more rows, and with longer lists of indices."""
    rows = next(iter(arrays.values())).shape[:1]
    return {
        name: np.resize(x, (len(x) + extra, *x.shape[1:]))
        if x.ndim and (name[0] == "k" or (name[0] in "xm" and x.shape[:1] == rows))
        else x
        for name, x in arrays.items()
    }


def _after_other_sizes(backend, program):
    """Call a function that has met other sizes, and require the bits of one that hasn't."""
    function, held = program.function(), []
    convert = gd.to_tensor if program.seed % 3 else np.asarray

    def call(compiled, arrays):
        gd.seed(0)
        held[:] = map(convert, arrays.values())
        results = compiled() if program.seed % 3 == 1 else compiled(*held)
        return gd.tree.map(lambda y: y.numpy(), results)

    compiled, fresh = (gd.jit(lambda *xs: function(*(xs or held)), backend) for _ in range(2))
    for extra in (5, 2):
        # The program may have its sizes written into it.
        with contextlib.suppress(ValueError, IndexError, TypeError):
            call(compiled, _lengthened(program.arrays(), extra))
    found, expected = (call(f, program.arrays()) for f in (compiled, fresh))
    for a, b in zip(gd.tree.leaves(found), gd.tree.leaves(expected), strict=True):
        assert np.array_equal(a, b, equal_nan=True), "The bits depend on earlier sizes."
    return found


MODES = {
    **{name: functools.partial(_executed, name) for name in EXECUTIONS},
    "static gradients": functools.partial(_executed, "prim on", grad=_static_grad),
    "static gradients, prim off": functools.partial(_executed, "prim off", grad=_static_grad),
    "static, any rows": _with_any_rows,
    "from outside": _from_outside,
    "changing sizes": functools.partial(_after_other_sizes, "numpy"),
    "changing sizes, native": functools.partial(_after_other_sizes, "native"),
    "native, unoptimised": _hastily,
    "native, as AVX2": functools.partial(_tiled, 32, 16, 2**18),
    "native, as AVX-512": functools.partial(_tiled, 64, 32, 2**13),
    "native, as NEON": functools.partial(_tiled, 16, 32, 2**20),
}
STATIC = [name for name in MODES if name.startswith(("prim", "static", "saved", "respelled"))]
NATIVE = [name for name in MODES if name.startswith("native")]


def may_refuse(mode, program, error):
    """Whether the manual says that this mode raises on such a program."""
    if mode == "static, any rows":
        return isinstance(error, TypeError | ValueError | IndexError)
    return mode == "saved" and "dropout" in program.definition() and "random" in str(error)
