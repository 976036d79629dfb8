"""Run the rows of docs/porting.md.

Paddle is no test dependency. With it installed, `python tests/porting_tables.py` checks its table.
"""

import ast
import contextlib
import re
import tempfile
from pathlib import Path

import numpy as np

import gradatim as gd

PAGE = Path(__file__).parent.parent / "docs/porting.md"
A = np.array([[0.3, -0.7], [1.2, 0.4], [-0.2, 0.9]])
WEIGHT = np.array([[0.5, -0.1], [0.2, 0.8]])


def rows(library):
    """Return the pairs of their spelling and ours."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {library}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(.*)` \| `(.*)` \|$", section, re.MULTILINE)


def _gradatim():
    net = gd.nn.Linear(2, 2, bias=False)
    net.load_state_dict({"weight": WEIGHT})
    return {"gd": gd, "x": gd.to_tensor(A, stop_gradient=False), "net": net}


def _pytorch():
    import torch

    net = torch.nn.Linear(2, 2, bias=False, dtype=torch.float64)
    net.load_state_dict({"weight": torch.tensor(WEIGHT)})
    return {"torch": torch, "x": torch.tensor(A, requires_grad=True), "net": net}


def _jax():
    import jax

    return {"jax": jax, "jnp": jax.numpy, "x": jax.numpy.array(A)}


def _paddle():
    import paddle

    paddle.set_default_dtype("float64")
    net = paddle.nn.Linear(2, 2, bias_attr=False)
    net.weight.set_value(WEIGHT.T)
    return {"paddle": paddle, "x": paddle.to_tensor(A, stop_gradient=False), "net": net}


SCOPES = {"gradatim": _gradatim, "PyTorch": _pytorch, "JAX": _jax, "Paddle": _paddle}


def _numbers(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [array for item in items for array in _numbers(item)]
    if hasattr(value, "tolist"):
        return [np.array(value.tolist())]
    return [np.array(value)] if isinstance(value, int) else []


def outcome(library, code):
    """Return the numbers that the last expression gives, and then what `net` gives."""
    scope = {"np": np, "a": A, "f": lambda x: (x**4).sum(), **SCOPES[library]()}
    *statements, last = ast.parse(code).body
    exec(compile(ast.Module(statements, []), PAGE.name, "exec"), scope)
    value = _numbers(eval(compile(ast.Expression(last.value), PAGE.name, "eval"), scope))
    return value, _numbers(scope["net"](scope["x"])) if "net" in scope else []


def check(library, theirs, ours):
    """Compare the two spellings: their values where theirs has some, and their effect on `net`."""
    for wanted, got in zip(outcome(library, theirs), outcome("gradatim", ours), strict=True):
        for expected, actual in zip(wanted, got if wanted else [], strict=True):
            assert actual.shape == expected.shape, ours
            # JAX computes in float32.
            np.testing.assert_allclose(actual, expected, 1e-5 if library == "JAX" else 1e-12)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for row in rows("Paddle"):
            check("Paddle", *row)
