"""Measure how many multiply-adds a second all the cores can do, and count those of a program."""

import ctypes
import functools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import gradatim as gd
from gradatim.compiler.builder import element_type
from gradatim.compiler.runtime import machine
from gradatim.compiler.target import host
from gradatim.ir import toposort

CHAINS, ROUNDS = 12, 10**7


@dataclass(frozen=True)
class Chains:
    """Independent multiply-adds that never leave the registers."""

    dtype: np.dtype
    lanes: int

    def emit(self, f):
        x, *starts = (
            f.load(f.scratch.at(64 * i), element_type(self.dtype), self.lanes)
            for i in range(CHAINS + 1)
        )
        with f.loop(ROUNDS, carried=starts) as loop:
            loop.values = [value * x + x for value in loop.values]
        for i, value in enumerate(loop.values):
            f.store(value, f.scratch.at(64 * i))


@functools.cache
def peak(dtype):
    kernel = Chains(np.dtype(dtype), host().vector_bytes // np.dtype(dtype).itemsize)
    loaded, threads = machine.load([kernel], host())[kernel], gd.get_num_threads()
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(loaded.address)
    memories, best = [np.zeros(1024) for _ in range(threads)], math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(lambda memory: run(0, 0, memory.ctypes.data, 0, 0), memories))
            best = min(best, time.perf_counter() - start)
    return threads * ROUNDS * CHAINS * kernel.lanes / best


def multiply_adds(program):
    """Count those of the matrix products alone."""
    count = 0
    for node in toposort(program.graph.outputs):
        if node.op.name == "contract_p":
            axes = zip(node.args[0].shape, node.params["left"], strict=True)
            count += node.type.size * math.prod(size for size, label in axes if label < 0)
    return count
