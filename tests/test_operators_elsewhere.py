"""The table of operators on JAX, PyTorch and onnxruntime.

By default an entry runs only if it is the first to use some primitive. `--full` runs them all.
"""

import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from operator_harness import checks, references
from operator_harness.checks import Trial
from operator_harness.executions import EXECUTIONS, Execution
from operator_table import families

import gradatim as gd
from gradatim.ir import decompose, toposort
from gradatim.primitives import Elementwise
from gradatim.static.program import contents_of

CASES = [case for family in families().values() for case in family.CASES if not case.data_dependent]
#: The primitives that each may refuse by name. docs/engines.md lists the same.
LACKING = {
    "jax": "bessel_i bessel_j erfcx",
    "torch": "bessel_i bessel_j gamma",
    "onnx": "adjugate banded_solve bessel_i bessel_j eigvals eigvalsh eigvecs eigvecsh erfcx "
    "erfinv expm gamma gammaln ndtri nextafter pinv polygamma qr svdvals svdvecs",
}


def _on_backend(backend, function, arrays):
    return gd.tree.map(lambda y: y.numpy(), gd.jit(function, backend=backend)(arrays))


def _on_onnxruntime(function, arrays):
    returned = []

    def remembering(nest):
        returned[:] = [function(nest)]
        return returned

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        try:
            gd.export.to_onnx(remembering, (arrays,), path)
        except (TypeError, ValueError):
            # Many entries make sense for one size only.
            gd.export.to_onnx(remembering, (arrays,), path, fixed_argnums=0)
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
    names = [given.name for given in session.get_inputs()]
    values = iter(session.run(None, dict(zip(names, gd.tree.leaves(arrays), strict=True))))
    return gd.tree.map(lambda _: next(values), returned[0])


ELSEWHERE = {
    "jax": Execution(functools.partial(_on_backend, "jax")),
    "torch": Execution(functools.partial(_on_backend, "torch")),
    "onnx": Execution(_on_onnxruntime),
}


def _primitives(case):
    with gd.static.program_guard(gd.static.Program()) as program:
        shapes = references.shapes_of(case, "equal")
        drawn = [
            x.draw(references.generator(), n) for x, n in zip(case.inputs, shapes, strict=True)
        ]
        case.on(gd)(
            *[
                gd.static.data(f"x{i}", x.shape, x.dtype)
                for i, x in enumerate(map(np.asarray, drawn))
            ]
        )
    return {node.op for node in toposort(decompose(contents_of("test", program).recording.kept()))}


@functools.cache
def _first_uses():
    seen, found = set(), {}
    for case in CASES:
        if new := _primitives(case) - seen:
            seen |= new
            found[case] = new
    return found


def _sample(engine):
    # XLA takes a quarter of a second for each, and has the standard's elementwise functions.
    return [
        case
        for turn, (case, new) in enumerate(_first_uses().items())
        if engine != "jax" or turn % 8 == 0 or not all(isinstance(op, Elementwise) for op in new)
    ]


def _trials(case, engine, full):
    moving = references.differentiable(case)
    yield Trial("derivatives", engine, "float64", moving, "equal", 2 if full else 1)
    if full:
        layout = "empty" if case.elementwise else "equal"
        # The entries at singular matrices count on NumPy, which factorises in double precision.
        if "linalg.det" not in case.operators:
            yield Trial("derivatives", engine, "float32", moving, "equal", 1)
        yield Trial("derivatives", engine, "float64", moving, layout, 1)
        if (
            case.elementwise
            and moving
            and len(references.problem_of(case, "equal", moving).values) == 1
        ):
            yield Trial("precise_forward", engine, "float64", moving, "equal", 6)


@pytest.mark.parametrize("engine", ELSEWHERE)
def test_operators(engine, request, monkeypatch, subtests):
    monkeypatch.setitem(EXECUTIONS, engine, ELSEWHERE[engine])
    full = request.config.getoption("full")
    for case in CASES if full else _sample(engine):
        with subtests.test(str(case)):
            try:
                for trial in dict.fromkeys(_trials(case, engine, full)):
                    checks.run(case, trial)
            except (NotImplementedError, ValueError) as error:
                if not _is_a_documented_refusal(engine, str(error)):
                    raise


def _is_a_documented_refusal(engine, message):
    if engine == "onnx" and re.search("draws random numbers|complex", message):
        return True
    named = set(re.findall(r"the operator (\w+) for", message))
    return bool(named) and named <= set(LACKING[engine].split())
