"""Importing the library loads little, and the rest arrives when it is used."""

import pickle
import subprocess
import sys
import types

import pytest

import gradatim as gd

HEAVY = ["jax", "llvmlite", "mpi4py", "numpy.random", "onnx", "optree", "safetensors", "scipy"]
HEAVY += ["torch", "gradatim.compiler", "gradatim.nn", "gradatim.tracing"]
SUBPACKAGES = [name for name in gd.__all__ if isinstance(getattr(gd, name), types.ModuleType)]


def run_fresh(code, stdin=b""):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], input=stdin, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def test_importing_and_a_small_eager_gradient_load_nothing_heavy():
    loaded = run_fresh("""
import sys, gradatim as gd
assert {"nn", "jit", "sin"} <= set(dir(gd))
x = gd.to_tensor(1.0, stop_gradient=False)
gd.sin(x).backward()
print(*sys.modules)""")
    assert "gradatim.ops" in loaded
    assert set(loaded).isdisjoint(HEAVY)


def test_any_subpackage_can_be_the_first():
    assert len(SUBPACKAGES) >= 14
    run_fresh(f"""
import sys, gradatim as gd
base = set(sys.modules)
for name in {SUBPACKAGES}:
    assert getattr(gd, name).__all__
    for module in [m for m in sys.modules if m.startswith("gradatim.") and m not in base]:
        parent, _, child = module.rpartition(".")
        del sys.modules[module]
        if parent in base:
            delattr(sys.modules[parent], child)""")


def test_subpackages_can_be_first_used_inside_a_trace():
    printed = run_fresh("""
import numpy as np, gradatim as gd
traces = []
@gd.jit
def f(x):
    traces.append(1)
    y = gd.nn.functional.relu(x) + gd.special.expit(0 * x) + 0 * gd.random.normal(0, 1, (2,))
    return gd.linalg.vector_norm(gd.fft.ifft(gd.fft.fft(y))) + gd.func.grad(gd.sin)(0.0)
print(round(f(np.array([2.5, 3.5])).item(), 9), round(f(np.array([2.5, 3.5])).item(), 9))
print(len(traces))""")
    assert printed == ["6.0", "6.0", "1"]


def test_numpy_and_pickle_find_what_is_not_loaded_yet():
    code = """
import pickle, sys, numpy as np, gradatim as gd
print(type(np.linalg.det(gd.eye(2))).__name__)
print(*pickle.load(sys.stdin.buffer)(gd.ones((5, 2))).shape)"""
    assert run_fresh(code, pickle.dumps(gd.nn.Linear(2, 3))) == ["Tensor", "5", "3"]


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'sine'"):
        _ = gd.sine
