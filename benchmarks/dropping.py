"""The memory of a process that compiles many different functions and drops each. Linux only."""

import gc
import os
from pathlib import Path

import numpy as np

import gradatim as gd


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def compile_and_drop(number):
    """Each number gives other shapes and another constant."""
    inputs, outputs = 3 + number % 50, 2 + number // 50
    gradient = gd.func.grad(lambda w, x: gd.sum(gd.tanh(x @ w * (1 + number / 7)) ** 2))
    gd.jit(gradient)(np.ones((inputs, outputs)), np.ones((40, inputs)))


def main():
    os.environ["GRADATIM_CACHE_DIR"] = ""
    for number in range(14_001):
        compile_and_drop(number)
        if number % 1000 == 0:
            print(f"{number} functions: {resident_megabytes():.0f} MB", flush=True)


if __name__ == "__main__":
    main()
