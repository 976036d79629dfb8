"""How a fourth-order training step scales with rows and threads, and the memory that it takes."""

import resource
import sys
from functools import partial

import numpy as np
from equations import PROBLEMS
from spellings import gradatim_step
from timing import seconds

import gradatim as gd


def main():
    problem = PROBLEMS["plate"]
    step, times = gradatim_step(problem, []), []
    for rows in (10**4, 10**5, 10**6):
        times.append(seconds(partial(step, *problem._replace(rows=rows).data("float64")), 3))
        growth = f", {times[-1] / times[-2]:.1f}x the last" if times[1:] else ""
        print(f"{rows} rows: {times[-1] * 1e3:.0f} ms{growth}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(f"the process took {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit:.0f} MB")

    for name in ("burgers", "plate", "wide"):
        call = partial(gradatim_step(PROBLEMS[name], []), *PROBLEMS[name].data("float64"))
        times, bits = {1: [], 2: []}, set()
        for threads in (1, 2) * 3:
            gd.set_num_threads(threads)
            times[threads].append(seconds(call))
            bits.add(b"".join(np.asarray(g).tobytes() for g in call()[1] if g is not None))
        same = "the same" if len(bits) == 1 else "DIFFERENT"
        print(f"{name}: two threads are {min(times[1]) / min(times[2]):.2f}x one, {same} bits")


if __name__ == "__main__":
    main()
