"""Measure how many multiply-adds a second all the cores can do, and count those of a program."""

import functools
from dataclasses import dataclass

import numpy as np
from timing import best_times

import gradatim as gd
from gradatim.compiler.codegen.builder import element_type
from gradatim.compiler.codegen.calls import Call, KernelStep
from gradatim.compiler.codegen.layout import ARENA, Buffer, Place
from gradatim.compiler.run.tables import Tables
from gradatim.compiler.target import host
from gradatim.ir import graph_of, toposort
from gradatim.primitives import contract

CHAINS, ROUNDS = 12, 10**7
BYTES_PER_THREAD = 4096


@dataclass(frozen=True)
class Chains:
    """Independent multiply-adds that never leave the registers."""

    dtype: np.dtype
    lanes: int

    def emit(self, f):
        memory = f.pointer(in_scratch=False).at(f.first * BYTES_PER_THREAD)
        x, *starts = (
            f.load(memory.at(64 * i), element_type(self.dtype), self.lanes)
            for i in range(CHAINS + 1)
        )
        with f.loop(ROUNDS, carried=starts) as loop:
            loop.values = [value * x + x for value in loop.values]
        for i, value in enumerate(loop.values):
            f.store(value, memory.at(64 * i))


@functools.cache
def peak(dtype):
    kernel = Chains(np.dtype(dtype), host().vector_bytes // np.dtype(dtype).itemsize)
    threads = gd.get_num_threads()
    call = Call(kernel, [Place(Buffer(0, ARENA + 1), kernel.dtype, 0, ())])
    tables = Tables([KernelStep(threads, 1, threads, [call])], host()).bind({})
    zeros = np.zeros((threads, BYTES_PER_THREAD), np.uint8)
    (best,) = best_times(lambda: tables.run([zeros]), rounds=20)
    return threads * ROUNDS * CHAINS * kernel.lanes / best


def multiply_adds(program):
    """Count those of the matrix products alone."""
    nodes = toposort(graph_of(program).outputs)
    return sum(contract.multiply_adds(node) for node in nodes if node.op is contract)
