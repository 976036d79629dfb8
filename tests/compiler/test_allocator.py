import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy._core.multiarray import get_handler_name

import gradatim as gd
from gradatim.compiler.run import allocator

BYTE = np.dtype(np.uint8)
MB = 2**20


def empty(size):
    return allocator.maker_for([(size,)], [BYTE])()[0]


def idle_bytes():
    return int(allocator._allocator().cache[2])


def test_a_freed_block_serves_the_next_array_of_nearly_its_size():
    first = empty(1_000_000)
    address = first.ctypes.data
    assert address % 64 == 0 and first.flags.owndata and first.base is None
    del first
    assert empty(1_000_001).ctypes.data == address


def test_a_view_keeps_its_block():
    whole = empty(100_000)
    whole[:] = 7
    part = whole[10:20]
    del whole
    empty(100_000)[:] = 0
    assert part.tolist() == [7] * 10


def test_living_arrays_never_overlap_in_any_thread():
    def churn(seed):
        rng, living = np.random.default_rng(seed), {}
        for value in range(1, 250):
            slot = rng.integers(12)
            if slot in living:
                array, expected = living.pop(slot)
                assert (array == expected).all()
            array = empty(int(2 ** rng.uniform(15, 17)))
            array[:] = value
            living[slot] = array, value

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))


def test_idle_memory_is_bounded_and_makes_way_for_other_sizes():
    count = allocator.MOST_IDLE // (8 * MB)
    arrays = [empty(8 * MB) for _ in range(count + 4)]
    arrays.clear()
    assert idle_bytes() == allocator.MOST_IDLE
    arrays = [empty(16 * MB) for _ in range(count // 2)]
    assert idle_bytes() == allocator.SLACK
    assert get_handler_name(empty(40 * MB)) == "default_allocator"


def test_resizing_keeps_the_entries():
    array = empty(40_000)
    array[:] = values = np.arange(40_000) % 251
    array.resize(90_000, refcheck=False)
    np.testing.assert_array_equal(array, np.pad(values, (0, 50_000)))
    array.resize(5, refcheck=False)
    assert array.tolist() == [0, 1, 2, 3, 4]


def test_zeros_are_cleared_in_a_used_block():
    empty(50_000)[:] = 1
    assert not allocator._allocator().context.copy().run(np.zeros, 50_000, BYTE).any()


def test_only_large_results_use_it_and_tracemalloc_sees_them_go():
    x = gd.linspace(0, 1, 100_000)
    assert get_handler_name((x + x)._value) == "gradatim"
    assert get_handler_name(np.empty(100_000)) == "default_allocator"
    tracemalloc.start()
    try:
        y = x + x
        held = tracemalloc.get_traced_memory()[0]
        del y
        assert held - tracemalloc.get_traced_memory()[0] >= x.nbytes
    finally:
        tracemalloc.stop()
