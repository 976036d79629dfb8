"""The ways to run a function of tensors, and to differentiate in each."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gradatim as gd


def _grad(outputs, inputs):
    return gd.grad(outputs, inputs, create_graph=True, allow_unused=True)


def _nested_jvp(function, xs, directions):
    def once(inner, direction):
        def both(*xs):
            levels, slopes = gd.func.jvp(inner, xs, direction)
            return [*levels, slopes[-1]]

        return both

    def levels(*xs):
        return [function(*xs)]

    for direction in directions:
        levels = once(levels, direction)
    return levels(*xs)[1:]


def _nested_forward_grad(function, xs, directions):
    levels = [function(*xs)]
    for direction in directions:
        levels.append(gd.static.forward_grad(levels[-1], xs, direction))
    return levels[1:]


@dataclass(frozen=True)
class Execution:
    #: From a function of a nest of tensors, and a nest of arrays, to its nest of results.
    run: Callable
    #: From outputs and inputs to the gradients, with `None` where there is none.
    gradients: Callable = _grad
    #: From a function, its arguments and some directions to its derivatives of each order.
    tangents: Callable = _nested_jvp


def _eagerly(function, arrays):
    return gd.tree.map(lambda y: y.numpy(), function(gd.tree.map(gd.to_tensor, arrays)))


def _compiled(backend):
    def run(function, arrays):
        return gd.tree.map(lambda y: y.numpy(), gd.jit(function, backend=backend)(arrays))

    return Execution(run)


def _static(prim, transform=lambda program, fetches: (program, fetches), open_rows=False):
    def run(function, arrays):
        program, feed = gd.static.Program(), {}

        def declare(array):
            name = f"x{len(feed)}"
            feed[name] = array
            shape = list(array.shape)
            if open_rows and shape and shape[0] > 1:
                shape[0] = None
            return gd.static.data(name, shape, array.dtype)

        if not prim:
            gd.prim.disable_prim()
        try:
            with gd.static.program_guard(program):
                results = function(gd.tree.map(declare, arrays))
        finally:
            gd.prim.enable_prim()
        program, fetches = transform(program, gd.tree.leaves(results))
        values = iter(gd.static.Executor("numpy").run(program, feed, fetches))
        return gd.tree.map(lambda _: next(values), results)

    return Execution(run, gd.static.gradients, _nested_forward_grad)


def _saved(program, fetches):
    with tempfile.TemporaryDirectory() as folder:
        gd.static.save(program, Path(folder, "program"), fetches)
        return gd.static.load(Path(folder, "program"))


def _respelled(program, fetches):
    gd.prim.orig2prim(program)
    gd.prim.prim2orig(program)
    return program, fetches


EXECUTIONS = {
    "eager": Execution(_eagerly),
    "numpy": _compiled("numpy"),
    "native": _compiled("native"),
    "prim on": _static(True),
    "prim off": _static(False),
    "open rows": _static(True, open_rows=True),
    "saved": _static(True, _saved),
    "respelled": _static(True, _respelled),
}
#: The modes of a user's function. The others check how primitives are sized, stored and spelled.
MODES = ("eager", "numpy", "native", "prim on", "prim off")
