import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradatim as gd
from gradatim.backends.native import native_program
from gradatim.compiler.codegen.kernels.matmul import Product
from gradatim.compiler.run import cores, machine, threads
from gradatim.compiler.target import host
from gradatim.ir import graph_of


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
    for count in (1, 2, 5, 37, 2):
        set_threads(count)
        results.add(gram(x, w).numpy().tobytes())
    assert len(results) == 1
    np.testing.assert_allclose(gram(x, w), np.tanh(x @ w).T @ x.astype("f8"), atol=0.02)


def test_many_rows_have_chunks_for_many_cores():
    program = native_program(graph_of(gram.program(np.ones((10**6, 9)), np.ones((9, 11)))))
    assert max(step.chunks for step in program.programs[0].steps) >= 512


def test_many_chunks_keep_the_digits_of_a_sum():
    # Every chunk gives the same term, so the rounding errors of their sum don't cancel.
    x, w = np.full((2**19, 8), 0.1, "f4"), np.full((8, 8), 0.7, "f4")
    want = 2**19 * np.tanh(x[:1].astype("f8") @ w).T @ x[:1]
    np.testing.assert_allclose(gram(x, w), want, rtol=1e-6)


def test_sleeping_workers_wake_one_another(set_threads, rng):
    x, w = rng.normal(size=(100_000, 9)), rng.normal(size=(9, 11))
    set_threads(23)
    gram(x, w)
    asleep = threads.pool()._workers[:22, 5]
    unseen, deadline = np.ones(22, bool), time.monotonic() + 60
    while not asleep.all():
        time.sleep(0.001)
    with ThreadPoolExecutor(1) as executor:
        while unseen.any():
            assert time.monotonic() < deadline
            call = executor.submit(gram, x, w)
            while not call.done():
                unseen &= asleep == 1


@pytest.mark.parametrize("refuses", [False, True])
def test_kernels_compiled_side_by_side_are_the_same(refuses, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    if refuses:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    kernels = [Product(np.dtype("f4"), 4, (height,), 2) for height in range(1, 5)]
    texts = [machine.module_text({"f": machine.Source.of(kernel)}) for kernel in kernels]
    alone = [machine.object_code(text, host()) for text in texts]
    before = cores.usable_cores()
    assert machine._object_codes(texts, host()) == alone
    assert cores.usable_cores() == before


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


@pytest.fixture
def default_with(monkeypatch):
    def default(**variables):
        for name in ("GRADATIM_NUM_THREADS", "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        threads._default_threads.cache_clear()
        return gd.get_num_threads()

    monkeypatch.setattr(threads, "_requested", None)
    yield default
    threads._default_threads.cache_clear()


def test_the_environment_sets_the_default(default_with):
    assert default_with(GRADATIM_NUM_THREADS=" 7", OMP_NUM_THREADS="3") == 7
    assert default_with(OMP_NUM_THREADS="5,2") == 5
    assert default_with(OMP_NUM_THREADS="many") == default_with() == cores.usable_cores()
    gd.set_num_threads(2)
    assert default_with(GRADATIM_NUM_THREADS="7") == 2


@pytest.mark.parametrize("text", ["0", "-2", "1.5", "many", "1000"])
def test_an_impossible_default_is_refused(text, default_with):
    with pytest.raises(ValueError, match=r"GRADATIM_NUM_THREADS.*from 1 to"):
        default_with(GRADATIM_NUM_THREADS=text)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("3:cpu:/docker/a", {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_a_containers_quota_limits_the_cores(membership, files, expected, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_HIERARCHY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert cores.usable_cores() == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="there is no affinity")
def test_a_forked_child_counts_its_own_cores():
    script = """
import os, gradatim as gd
gd.get_num_threads()
if not os.fork():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os._exit(gd.get_num_threads())
assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
"""
    unset = os.environ | {"GRADATIM_NUM_THREADS": "", "OMP_NUM_THREADS": ""}
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, env=unset)
