"""Seeded damage to checkpoints and saved programs: to their bytes, or to their JSON.

Most damage comes with a mended checksum, so that it reaches the reader behind. A file must then
load, or be refused by name with `ValueError`, in little memory. A program that loads must give
results of its own types, on NumPy and natively, or refuse to run.
"""

import copy
import functools
import hashlib
import json
import random
import tempfile
import traceback
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
from random_programs.vocabulary import CASES, leaves_of

import gradatim as gd
from gradatim.io import checkpoints, container as safetensors_container
from gradatim.ir import check, graph_of, toposort
from gradatim.primitives import BY_NAME
from gradatim.static import container
from gradatim.static.program import contents_of

_MOST_BYTES = 20 * 2**20
_MOST_ENTRIES_RUN = 10**5
_SEEDS_PER_FILE = 20
_SAVABLE = [c for c in CASES if c.inputs and not c.data_dependent and "dropout" not in c.source]
_NUMBERS = [
    0,
    1,
    2,
    3,
    -1,
    -2,
    7,
    64,
    10**4,
    10**8,
    2**31,
    2**40,
    2**63 - 1,
    2**64,
    -(2**63),
    10**400,
]
_WORDS = [
    "",
    "bool",
    "int8",
    "uint64",
    "float32",
    "complex128",
    "float16",
    "object",
    "\ud800",
    "n0",
]
_WORDS += [
    "F16",
    "BF16",
    "BOOL",
    "C64",
    "U8",
    "F64",
    "tensor",
    "scalar",
    "dict",
    "complex",
    "9" * 5000,
]
_ODD = [None, True, 0.5, 1e999, float("nan"), [], {}, [[]], [0] * 70, [1] * 70, [2**31] * 3]
_ODD += [[0, 2**62], {"terms": [[1, ["n0"] * 40]]}, {"terms": [[-3, ["n0"]]]}, {"terms": []}]


def _damaged_bytes(pick, content):
    content = bytearray(content)
    for _ in range(pick.choice([1, 1, 2, 5])):
        at = pick.randrange(pick.choice([len(content), len(content), 32]) + 1)
        end, flipped = at + pick.choice([1, 1, 2, 8, 50]), 1 << pick.randrange(8)
        piece = content[at:end]
        content[at:end] = pick.choice(
            [
                bytes(byte ^ flipped for byte in piece),
                pick.randbytes(len(piece)),
                b"\xff" * len(piece),
                bytes(pick.choices(b'0123456789-,[]{}"', k=len(piece))),
                b"",
                piece * 2,
                b"[" * 3000,
            ]
        )
    return bytes(content[: pick.randrange(len(content) + 1)] if pick.random() < 0.1 else content)


def _places(tree):
    """Return each container in `tree` with each of its keys."""
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    return [place for key in keys for place in [(tree, key), *_places(tree[key])]]


def _another(pick, value, places):
    """Return a value for the place of `value`: mostly of its kind, which gets further."""
    alike = [holder[key] for holder, key in places if type(holder[key]) is type(value)]
    if pick.random() < 0.2:
        return pick.choice(_ODD + _NUMBERS + _WORDS)
    if type(value) is int:
        return pick.choice([value + 1, value - 1, pick.choice(alike), *pick.sample(_NUMBERS, 2)])
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return pick.choice(sorted(BY_NAME) if value in BY_NAME else pick.choice([alike, _WORDS]))
    if isinstance(value, list):
        return pick.choice([value[::-1], value[1:], value + value[-1:], pick.choice(alike)])
    return pick.choice(alike)


def _damaged_json(pick, text):
    root = [json.loads(text)]
    for _ in range(pick.choice([1, 1, 1, 2, 3])):
        places = _places(root)
        # Each key is as likely as any other, or those of rare primitives would hardly be tried.
        name = pick.choice(sorted({key for _, key in places if isinstance(key, str)}) or [0])
        holder, key = pick.choice([place for place in places if place[1] == name])
        holder, key = pick.choice([(holder, key), *_places(holder[key])])
        if holder is not root and pick.random() < 0.05:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(_another(pick, holder[key], places))
    return json.dumps(root[0], separators=(",", ":")).encode()


def _loaded(load, path):
    """Return what `load` gives, or `None` if it refuses the file as it should."""
    tracemalloc.start()
    try:
        return load(path)
    except ValueError as error:
        assert str(path) in str(error), f"The message doesn't name the file: {error}"
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < _MOST_BYTES, f"It took {peak} bytes."


def _reported(attempt):
    def report(seed):
        """Return what went wrong with the file of this seed, or `None`."""
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
            try:
                attempt(seed, Path(folder, "file"))
            except Exception:
                return traceback.format_exc(limit=-5)[-3000:]
        return None

    return report


def _tree(pick, depth):
    if depth and pick.random() < 0.8:
        items = [_tree(pick, depth - 1) for _ in range(pick.randint(1, 3))]
        keys = pick.sample(["w", "b", 1, None, (2.5, "k")], len(items))
        return pick.choice([items, tuple(items), dict(zip(keys, items, strict=True))])
    dtype = pick.choice(["bool", "int8", "uint32", "int64", "float32", "float64", "complex64"])
    array = np.ones(pick.choice([(), (0, 2), (1,), (2,), (3, 2)]), dtype)
    return pick.choice([array, gd.to_tensor(array), array.sum(), None, 2, 0.5, 1j, "text"])


def _packed(header, data):
    return len(header).to_bytes(8, "little") + header + data


def damaged_checkpoint(seed, path):
    """Write a damaged checkpoint, and return whether it loads."""
    pick = random.Random(seed)
    gd.save(_tree(pick, 3), path)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:end]), content[end:]
    # The library that writes the header doesn't keep the order of these.
    metadata = header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    part = pick.choice(["bytes", "header", "header", "tree", "tree", "tree's bytes"])
    if part.startswith("tree"):
        damage = _damaged_json if part == "tree" else _damaged_bytes
        text = damage(pick, metadata["gradatim.tree"].encode()).decode(errors="replace")
        checksum = checkpoints._checksum(text, safetensors_container.arrays_of(path, content))
        metadata |= {"gradatim.tree": text, "gradatim.checksum": checksum}
    elif pick.random() < 0.5:
        # As another library's file, it has no checksum.
        del header["__metadata__"]
    text = json.dumps(header).encode()
    content = _packed(_damaged_json(pick, text) if part == "header" else text, data)
    path.write_bytes(_damaged_bytes(pick, content) if part == "bytes" else content)
    return _loaded(lambda path: [gd.load(path)], path) is not None


def _training():
    net = gd.nn.MLP([2, 3, 1])
    x = gd.static.data("x", [None, 2], "float64")
    x.stop_gradient = False
    (slopes,) = gd.static.gradients(net(x), x)
    loss = gd.mean(slopes[1:] ** 2)
    gd.optim.SGD(net.parameters(), lr=0.1, momentum=0.5).minimize(loss)
    return [x, loss]


def _entry(case, differentiated):
    rng = np.random.default_rng(0)
    samples = [np.asarray(x.draw(rng, (3,) if case.elementwise else x.shape)) for x in case.inputs]
    inputs = [gd.static.data(f"x{i}", x.shape, x.dtype) for i, x in enumerate(samples)]
    moving = [x for x in inputs if differentiated and x.dtype.kind in "fc"]
    for x in moving:
        x.stop_gradient = False
    results = leaves_of(case.on(gd)(*[gd.asarray(x, copy=True) for x in inputs]))
    smooth = [gd.real(y) for y in results if not y.stop_gradient]
    return results + gd.tree.leaves(gd.static.gradients(smooth, moving) if smooth else [])


@functools.lru_cache(maxsize=1)
def _whole_program(number):
    """Return the description and the arrays of a file. The table brings in every primitive."""
    pick = random.Random(number)
    gd.seed(number)
    pick.choice([gd.prim.disable_prim, gd.prim.enable_prim, gd.prim.enable_prim])()
    try:
        with gd.static.program_guard(gd.static.Program()) as program:
            case = pick.choice(_SAVABLE)
            fetches = _entry(case, pick.random() < 0.4) if number % 10 else _training()
    finally:
        gd.prim.enable_prim()
    with tempfile.TemporaryDirectory() as folder:
        gd.static.save(program, Path(folder, "file"), fetches)
        return container.read(Path(folder, "file"))[1:]


def _results(path, backend):
    """Load the program anew, since a run may update it, and run it if it is small."""
    program, fetches = gd.static.load(path)
    feed = {}
    nodes = toposort([*graph_of(program).inputs, *graph_of(program).outputs])
    inner = [
        n for node in nodes if hasattr(node.op, "graph") for n in toposort(node.op.graph.outputs)
    ]
    sizes = [[n if type(n) is int else 3 for n in node.shape] for node in (*nodes, *inner)]
    if any(
        np.prod([max(n, 1) for n in shape], dtype=object) > _MOST_ENTRIES_RUN for shape in sizes
    ):
        return None
    for name, node in contents_of("test", program).recording.feeds.items():
        shape = [n if type(n) is int else 3 for n in node.shape]
        feed[name] = np.random.default_rng(0).uniform(0.2, 0.9, shape).astype(node.dtype)
    try:
        results = gd.static.Executor(backend).run(program, feed, fetches)
    except (ValueError, IndexError):
        return None
    for result, fetch in zip(results, fetches, strict=True):
        assert (result.dtype, result.ndim) == (fetch.dtype, fetch.ndim)
        assert all(
            type(n) is not int or n == m for n, m in zip(fetch.shape, result.shape, strict=True)
        )
    return results


def damaged_program(seed, path):
    """Write a damaged program, run it if it loads, and return whether it does."""
    pick = random.Random(seed)
    text, arrays = _whole_program(seed // _SEEDS_PER_FILE)
    part = pick.choice(["bytes", "text", "arrays", *["json"] * 9])
    if part in ("json", "text"):
        text = (_damaged_json if part == "json" else _damaged_bytes)(pick, text)
    arrays = _damaged_bytes(pick, arrays) if part == "arrays" else arrays
    content = container._HEADER.pack(b"gradatim", 1, len(text), len(arrays)) + text + arrays
    content += hashlib.sha256(content).digest()
    path.write_bytes(_damaged_bytes(pick, content) if part == "bytes" else content)
    loaded = _loaded(gd.static.load, path)
    if loaded:
        check(graph_of(loaded[0]))
        assert isinstance(str(loaded[0]), str)
        expected = _results(path, "numpy")
        if expected and pick.random() < 0.3:
            for found, wanted in zip(_results(path, "native"), expected, strict=True):
                assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    return loaded is not None


checkpoint_report, saved_program_report = map(_reported, (damaged_checkpoint, damaged_program))
