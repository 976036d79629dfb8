"""Seeded programs of views, copies and writes, whose lines mean the same in NumPy and here."""

import math

import numpy as np

SHAPES = [(6, 8), (32, 2), (2, 4, 6), (4, 4), (40,)]


def _key(rng, shape):
    items = []
    for size in shape[: rng.integers(len(shape) + 1)]:
        if rng.random() < 0.1:
            items.append("None")
        if size and rng.random() < 0.4:
            items.append(str(rng.integers(-size, size)))
        else:
            ends = [rng.choice(["", rng.integers(-size, size + 1)], p=[0.7, 0.3]) for _ in "ab"]
            items.append(":".join([*ends, rng.choice(["", "", "2", "-1", "-3"])]))
    return ", ".join(items + ["..."] * (not items or rng.random() < 0.2))


def _factors(rng, size):
    first = rng.choice([n for n in range(1, size + 1) if size % n == 0]) if size else 2
    return [(size,), (int(first), size // int(first)), (size // int(first), 1, int(first))][
        rng.integers(3)
    ]


def _indices(rng, shape):
    return str(rng.integers(shape[0], size=3).tolist()) if shape and shape[0] else "..."


def _taken(rng, name, shape):
    """Return an expression for a view of `name`, or for a copy."""
    order = tuple(rng.permutation(len(shape)).tolist())
    forms = [
        *[f"{name}[{_key(rng, shape)}]"] * 5,
        *[f"{name}.reshape({_factors(rng, math.prod(shape))})"] * 3,
        f"{name}.T",
        f"xp.permute_dims({name}, {order})",
        f"xp.flip({name}, {order[:1]})",
        f"xp.expand_dims({name}, -1)",
        f"{name}.squeeze()",
        f"{name}.ravel()",
        f"{name}.flatten()",
        f"{name}.copy()",
        f"{name}[{_indices(rng, shape)}].copy()",
        f"xp.broadcast_to({name}, {(2, *shape)})",
        f"xp.diagonal({name}, {rng.integers(-1, 2)})",
        f"xp.einsum('{'...ii->...i' if len(set(shape[-2:])) == 1 else 'ij->ji'}', {name})",
        f"xp.array_split({name}, 2)[1]",
    ]
    return forms[rng.integers(len(forms))]


def _line(rng, arrays):
    names = [name for name in arrays if name.startswith("v")]
    # Favour the newest, so that views of views grow long.
    a, b = names[-1] if rng.random() < 0.5 else rng.choice(names), rng.choice(names)
    shape, key = arrays[a].shape, _key(rng, arrays[a].shape)
    value = rng.choice([f"xp.sin({b}).sum() / 32", f"{rng.integers(9) / 4}", f"xp.sin({a}[{key}])"])
    forms = [
        *[f"v{len(names)} = {_taken(rng, a, shape)}"] * 6,
        f"{a}[{key}] = {value}",
        f"{a}[{key}] = xp.flip({a}[{key}]) if {a}[{key}].ndim else 1.0",
        f"{a}[{key}] += {value}",
        f"{a}[{_indices(rng, shape)}] = xp.cos({b}).sum() / 32",
        f"{a} *= xp.cos({a})",
        f"total = total + (xp.sin({a}) * {a}).sum()",
    ]
    return forms[rng.integers(len(forms))]


def run(lines, variables, xp):
    """Run `lines` on the dictionary `variables`, and return it."""
    exec("\n".join(lines), {"xp": xp}, variables)
    return variables


def start(x):
    return {"v0": x * 1, "total": x.sum() * 0}


def program(seed, length=24):
    """Return an input and some lines that NumPy accepts."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=SHAPES[seed % len(SHAPES)])
    arrays, lines = start(x), []
    while len(lines) < length:
        line = _line(rng, arrays)
        try:
            after = run([line], dict(arrays), np)
        except (ValueError, IndexError, TypeError):
            continue
        # NumPy's scalars can't be written to, so they end as arrays of their own.
        made = line.split(" = ")[0]
        if made.startswith("v") and isinstance(after.get(made), np.generic):
            if not line.endswith("]"):
                continue
            line = f"{made} = xp.asarray({line.split(' = ')[1]})"
            after[made] = np.asarray(after[made])
        arrays = after
        lines.append(line)
    return x, lines


def score(variables, xp):
    """Return one number that depends on every entry of every variable, and on its place."""
    weights = [np.cos(np.arange(v.size)).reshape(v.shape) for v in variables.values()]
    return sum((xp.sin(v) * w).sum() for v, w in zip(variables.values(), weights, strict=True))
