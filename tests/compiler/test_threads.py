import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradatim as gd


@gd.jit
def gram(x, w):
    return gd.tanh(x @ w).T @ x


@pytest.fixture
def set_threads():
    before = gd.get_num_threads()
    yield gd.set_num_threads
    gd.set_num_threads(before)


def test_any_number_of_threads_gives_the_same_bits(set_threads, rng):
    x, w = rng.normal(size=(30_001, 9)).astype("f4"), rng.normal(size=(9, 11)).astype("f4")
    results = set()
    for threads in (1, 2, 5, 2):
        set_threads(threads)
        results.add(gram(x, w).numpy().tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(gram(x, w), np.tanh(x @ w).T @ x.astype("f8"), atol=0.02)


def test_python_threads_can_call_one_function_at_once(rng):
    xs, w = rng.normal(size=(24, 9000, 9)), rng.normal(size=(9, 11))
    with ThreadPoolExecutor(4) as executor:
        for x, result in zip(xs, executor.map(lambda x: gram(x, w), xs), strict=True):
            np.testing.assert_allclose(result, np.tanh(x @ w).T @ x, atol=1e-9)


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_an_impossible_thread_count_is_refused(count):
    with pytest.raises(ValueError, match="from 1 to"):
        gd.set_num_threads(count)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_computes_and_both_exit_cleanly():
    script = """
import os, numpy as np, gradatim as gd
gd.set_num_threads(3)
f, x = gd.jit(lambda x: gd.sum(x * x)), np.ones((400_000, 2))
assert f(x).item() == 800_000
child = os.fork()
assert f(2 * x).item() == 3_200_000
if child:
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)
