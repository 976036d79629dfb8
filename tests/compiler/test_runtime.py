"""What generated code must never do to the process that runs it."""

import ctypes
import gc
import mmap
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest

import gradatim as gd
from gradatim.compiler import program
from gradatim.compiler.run import machine, tables
from gradatim.ir import graph_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these use Linux's system calls")


def run(script):
    command = [sys.executable, "-c", "import numpy as np, gradatim as gd" + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def beside_a_guard_page(shape, dtype, at_end):
    """Return an array that touches a page whose reading or writing ends the process."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (inner - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def everything(x, w, columns):
    x, w = (gd.to_tensor(a, stop_gradient=False) for a in (x, w))
    h = gd.tanh(x @ w)
    (slope,) = gd.grad(gd.sin(h @ w.T), x, create_graph=True)
    loss = gd.mean(slope[:, columns] ** 2) + gd.sum(gd.max(h[1:], axis=1))
    return h, h.T, slope, h > 0, *gd.grad(loss, [x, w]), gd.sum(x * x, axis=0), x[::-2] + 1


def line_sums(x, w, columns):
    return gd.sum(x * x, axis=0), gd.max(x, axis=1), x @ w[:, 0], w[columns]


def on_edges(x, w, columns):
    """Reads and adds into the last line of a table, and keeps values for a second pass."""
    ends = (gd.arange(9 * len(x) + 2) + columns[0]) % len(x) - 1
    filters = gd.tanh(gd.tanh(x[ends] @ w) @ w.T @ w)
    nodes = gd.index_add(gd.zeros((len(x), w.shape[1]), x.dtype), 0, ends[::-1], filters)
    return nodes, gd.sum(filters * nodes[ends], axis=1) / 99


def on_pairs(x, w, columns):
    filters = gd.tanh((x[:, None] - x) @ w)
    return gd.mean(filters * gd.mean(filters, axis=0), axis=1), gd.cumsum(x[:, columns], axis=0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("function", "rows", "inputs", "width"),
    [
        (everything, 3, 5, 7),
        (everything, 131, 17, 3),
        (everything, 65, 49, 51),
        (line_sums, 65, 515, 1),
        (on_edges, 23, 19, 37),
        (on_edges, 11, 3, 1),
        (on_pairs, 9, 3, 5),
        (on_pairs, 35, 5, 3),
    ],
)
def test_no_access_leaves_its_array(function, rows, inputs, width, dtype, rng, monkeypatch):
    args = [(rng.normal(size=s) / 4).astype(dtype) for s in [(rows, inputs), (inputs, width)]]
    args.append(np.array([inputs - 1, 0, 0]))
    native = program.NativeProgram(graph_of(gd.jit(function).program(*args))).bind({})
    want = gd.jit(function, backend="numpy")(*args)
    for at_end in (False, True):

        def guarded(shape, dtype=np.uint8, at_end=at_end):
            return beside_a_guard_page(shape, dtype, at_end)

        monkeypatch.setattr(program, "np", types.SimpleNamespace(**vars(np) | {"empty": guarded}))
        monkeypatch.setattr(tables, "aligned_bytes", guarded)
        monkeypatch.setattr(tables, "_idle", [])
        copies = [guarded(a.shape, a.dtype) for a in args]
        for copy, original in zip(copies, args, strict=True):
            copy[...] = original
        for got, expected in zip(native(*copies), want, strict=True):
            np.testing.assert_allclose(got, expected.numpy(), atol=1e3 * np.finfo(dtype).eps)


def narrow_sums(x, w, columns):
    h = gd.tanh(x @ w)
    counts = (h > 0).astype("int32")
    return gd.sum(counts, axis=0, dtype="int32"), gd.any(h > 2, axis=0), gd.all(h < 2, axis=0)


@pytest.mark.parametrize("rows", [7, 32, 37, 100])
@pytest.mark.parametrize("function", [everything, narrow_sums])
def test_what_the_scratch_held_before_never_shows(function, rows, rng):
    args = rng.normal(size=(rows, 5)), rng.normal(size=(5, 7)), np.array([4, 0])
    compiled = gd.jit(function)
    want = compiled(*args)
    for byte in (0, 255):
        for space in tables._idle:
            space.memory[...] = byte
        for got, expected in zip(compiled(*args), want, strict=True):
            np.testing.assert_array_equal(got.numpy(), expected.numpy())


def test_dropped_functions_give_their_machine_code_back(monkeypatch):
    monkeypatch.setattr(machine, "_recent", [])

    def living():
        machine._recent.clear()
        gc.collect()
        return len(set(machine._modules.values()))

    before = living()
    for power in range(2, 12):
        assert gd.jit(lambda x, n=power: sum([-x] * n, x * x))(np.ones(3))[0].item() == 1 - power
    assert living() <= before


def test_idle_workers_sleep_and_processes_of_both_kinds_compute():
    run("""
        import multiprocessing, time
        gd.set_num_threads(4)
        total, x = gd.jit(lambda x: gd.sum(x * x)), np.ones((400_000, 2))
        assert total(x).item() == 800_000

        def worker_states():
            from pathlib import Path
            tasks = Path("/proc/self/task").glob("*/stat")
            return [task.read_text().rpartition(")")[2].split()[0] for task in tasks]

        assert len(worker_states()) >= 4
        while worker_states().count("R") > 1:
            time.sleep(0.05)

        def in_child(scale):
            return total(scale * x).item()

        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(in_child, [2, 3]) == [3_200_000, 7_200_000]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(gd.jit(gd.sum), [x]).item() == 800_000
    """)


def test_the_process_exits_cleanly_while_a_daemon_thread_computes():
    done = run("""
        import threading
        f, x = gd.jit(lambda x: gd.sum(gd.tanh(x))), np.ones((2_000_000, 2))
        started = threading.Event()

        def for_ever():
            while True:
                f(x)
                started.set()

        threading.Thread(target=for_ever, daemon=True).start()
        started.wait()
    """)
    assert done.stderr == ""


def test_without_executable_memory_it_warns_once_and_runs_on_numpy():
    done = run("""
        import ctypes
        # PR_SET_MDWE, with which a process gives up making memory executable, came in Linux 6.3.
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            from gradatim.compiler.run import permission
            permission._can_make_memory_executable = lambda: False
        x = np.full(20_000, 0.5)
        for f in (gd.jit(gd.tanh), gd.jit(gd.tanh, strict=True), gd.tanh):
            assert np.allclose(f(x).numpy(), np.tanh(0.5))
        assert "NumPy" in gd.jit(gd.sin).explain(x)
        for method in (gd.optim.LBFGS, gd.optim.SSBroyden):
            w = gd.nn.Parameter([0.0, 0.0])
            method([w]).run(lambda: (w[0] - 1) ** 2 + 9 * (w[1] - w[0] ** 2) ** 2)
            assert np.allclose(w.numpy(), 1)
    """)
    assert done.stderr.count("denies executable memory") == 1
