"""Call an entry of the table on computed values, which move its sample inputs a little."""

import numpy as np

from random_programs.vocabulary import CASES


def call_of_an_entry(builder, fields):
    """Return the source of a call: on whole arrays, or mapped over the rows of a value."""
    pick, a = builder.pick, fields["a"]
    case, shape = pick.choice(CASES), builder.arrays[a].shape
    rng = np.random.default_rng(pick.getrandbits(32))
    mapped = len(shape) == 2 and shape[0] <= 9 and pick.random() < 0.6
    mapped &= not (case.elementwise or case.data_dependent or "dropout" in case.source)
    args, axes, finite = [], [], True
    for given in case.inputs:
        own = pick.choice([(), shape[-1:]]) if case.elementwise else given.shape
        sample = np.asarray(given.draw(rng, own))
        moves = sample.dtype.kind in "fc" and not given.frozen
        finite &= bool(np.isfinite(sample).all())
        values = np.round(sample, 3) if moves else sample
        source = f"draw.sample({values.ravel().tolist()}, {own}, '{sample.dtype}')"
        name = builder.input("k", source, False)
        moves &= not any(at == 0 for at in axes) or pick.random() < 0.8
        axes.append(0 if moves else None)
        if not moves:
            args.append(name)
            continue
        if case.elementwise:
            mover = fields["b"] if args else a
        elif mapped:
            mover = f"{a}[:, {builder.indices(shape[1], own)}]"
        else:
            mover = f"{a}.reshape(-1)[{builder.indices(builder.arrays[a].size, own)}]"
        reach = 0.08 + 0.05j if sample.dtype.kind == "c" else 0.08
        moved = f"{name} + {reach} * xp.sin(4 * {mover})"
        args.append(moved if given.project is np.asarray else f"hermitian(xp, {moved})")
    function = f"entry(xp, {case.source!r}, {pick.randrange(12)}, {a})"
    if mapped and 0 in axes:
        function = f"xp.func.vmap({function}, {tuple(axes)})"
    call = f"{function}({', '.join(args)})"
    return call if finite else f"xp.nan_to_num({call}, nan=3.0, posinf=4.0, neginf=-5.0)"
