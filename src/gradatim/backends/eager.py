"""Choose how one eager operator runs."""

from gradatim.backends.numpy import Runner, to_python
from gradatim.ir import Graph


def eager_runner(graph: Graph) -> Runner:
    return to_python(graph)
