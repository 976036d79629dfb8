"""A forked child goes on working, whatever another thread of its parent was doing."""

import os
import subprocess
import sys

import pytest

# In a process of its own, since other libraries' threads don't survive a fork.
SCRIPT = """
import contextlib, gc, os, signal, threading
import numpy as np
import gradatim as gd
from gradatim.ir import locks

compiled = gd.jit(gd.sin)
inside, done = threading.Event(), threading.Event()

def hold_everything(graph):
    with contextlib.ExitStack() as stack:
        for lock in list(locks._locks):
            stack.enter_context(lock.held)
        inside.set()
        done.wait()
    return usual(graph)

blocked = gd.jit(gd.cos)
usual, blocked._compile = blocked._compile, hold_everything
thread = threading.Thread(target=blocked, args=[np.ones(2)])
thread.start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    x = gd.to_tensor(np.zeros((7, 3)), stop_gradient=False)
    (slope,) = gd.grad(compiled(x), x)
    os._exit(0 if gc.isenabled() and slope.sum().item() == 21 else 1)
done.set()
thread.join()
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork on this system.")
def test_a_child_compiles_while_its_parents_thread_held_every_lock():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=120)
