"""Time a training step beside the fastest spelling in JAX or PyTorch, and compare the results.

Needs jax, folx and torch; with --eager, only torch. Each spelling runs in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

import numpy as np
from equations import PROBLEMS
from spellings import LIBRARIES
from timing import GENEROUS_MALLOC, seconds, timed


def measure_here(spelling, name, dtype):
    library, *options = spelling.split("-")
    step, (weights, points) = (
        LIBRARIES[library](PROBLEMS[name], options),
        PROBLEMS[name].data(dtype),
    )
    first, (loss, gradients) = timed(lambda: step(weights, points))
    flat = [
        np.zeros(w.size) if g is None else np.ravel(g.tolist())
        for w, g in zip(weights, gradients, strict=True)
    ]
    values = [float(loss), *np.concatenate(flat)]
    result = {"first": first, "step": seconds(lambda: step(weights, points), 1), "values": values}
    if spelling == "gradatim":
        from peak import multiply_adds, peak

        result["share"] = (
            multiply_adds(step.program(weights, points)) / result["step"] / peak(dtype)
        )
    return result


def measure(spelling, name, dtype, eager):
    env = os.environ | {"GRADATIM_CACHE_DIR": ""}
    if not eager and not spelling.startswith("gradatim"):
        env |= GENEROUS_MALLOC
    if "unfused" in spelling:
        env["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    command = [sys.executable, __file__, name, "--only", spelling, dtype]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def measure_peers(name, dtype, eager):
    if eager:
        return {"torch": measure("torch", name, dtype, eager)}
    problem = PROBLEMS[name]
    spellings = (
        ["jax-reverse"]
        + ["jax-forward"] * (problem.sizes[0] < 8)
        + ["jax-folx"] * problem.is_poisson
    )
    spellings += [f"{spelling}-chunked" for spelling in spellings if problem.rows >= 1000]
    peers = {spelling: measure(spelling, name, dtype, eager) for spelling in spellings}
    best = min(peers, key=lambda spelling: peers[spelling]["step"])
    more = [f"{s}-unfused" for s in spellings if s == best or "folx" in s] + ["torch"]
    return peers | {spelling: measure(spelling, name, dtype, eager) for spelling in more}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PROBLEMS)
    parser.add_argument("--eager", action="store_true", help="compare without compiling")
    parser.add_argument("--avx2", action="store_true", help="also time gradatim's AVX2 code")
    parser.add_argument("--only", nargs=2, metavar=("SPELLING", "DTYPE"), help="print one as JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure_here(args.only[0], args.names[0], args.only[1])))
        return
    ratios = {}
    for name in args.names:
        for dtype, tolerance in (("float32", 1e-3), ("float64", 1e-10)):
            ours = measure("gradatim-eager" if args.eager else "gradatim", name, dtype, args.eager)
            peers = measure_peers(name, dtype, args.eager)
            got, want = np.array(ours["values"]), np.array(peers["torch"]["values"])
            if not np.linalg.norm(got - want) < tolerance * np.linalg.norm(want):
                sys.exit(f"{name} {dtype}: the loss and gradients differ from PyTorch's.")
            line = f"{name} {dtype}: {ours['step'] * 1e3:.2f} ms, first call {ours['first']:.1f} s"
            for peer in peers if args.eager else [min(peers, key=lambda s: peers[s]["step"])]:
                ratio = peers[peer]["step"] / ours["step"]
                ratios.setdefault(peer if args.eager else "the fastest peer", []).append(ratio)
                line += f"; {ratio:.2f}x {peer} ({peers[peer]['step'] * 1e3:.2f} ms)"
            if not args.eager:
                fastest = min(result["step"] for result in peers.values())
                jax = min((peers[s] for s in peers if s != "torch"), key=lambda r: r["step"])
                more = {"JAX's first call": jax["first"] / ours["first"]}
                if args.avx2:
                    held = measure("gradatim-avx2", name, dtype, False)
                    more["the fastest peer, held to AVX2"] = fastest / held["step"]
                for label, ratio in more.items():
                    ratios.setdefault(label, []).append(ratio)
                    line += f"; {ratio:.2f}x {label}"
                line += f"; {ours['share']:.0%} of the FMA peak"
            print(line, flush=True)
    for peer, values in ratios.items():
        print(f"geometric mean: {statistics.geometric_mean(values):.2f}x the speed of {peer}")


if __name__ == "__main__":
    main()
