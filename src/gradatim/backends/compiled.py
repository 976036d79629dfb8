"""What a backend makes of a graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradatim.backends.numpy import Runner, to_python
from gradatim.ir import Array, Graph


class Compiled(NamedTuple):
    #: Its results share no memory with its arguments, which may be the user's own arrays.
    run: Runner
    #: Lines that say how it runs.
    report: Sequence[str]


def on_numpy(graph: Graph) -> Runner:
    """Return a runner on NumPy whose results are arrays of their own."""
    run = to_python(graph)

    def run_and_copy(*arrays: Array) -> list[Array]:
        given = set(map(id, arrays))
        return [np.array(x) if x.base is not None or id(x) in given else x for x in run(*arrays)]

    return run_and_copy
