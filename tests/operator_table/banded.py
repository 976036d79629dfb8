import numpy as np

from operator_table import Input, case, complexes


def _bands(shape, row):
    """The diagonal in `row` dominates."""
    dominant = np.eye(shape[-2])[row, :, None]
    return Input(lambda rng, shape: rng.uniform(0.3, 1, shape) + 3 * dominant, shape)


CASES = [
    case(
        f"xp.linalg.solve_banded({counts}, x, y)",
        *inputs,
        reference=f"np.vectorize(lambda a, b: scipy.linalg.solve_banded({counts}, a, b), "
        f"signature='(w,n),{axes}->{axes}')(x, y)",
    )
    for counts, axes, *inputs in (
        ((1, 1), "(n)", _bands((2, 3, 4), 1), (4,)),
        ((2, 1), "(n,k)", _bands((4, 5), 1), (2, 5, 2)),
        ((0, 3), "(n)", _bands((4, 2), 3), complexes((2,))),
        ((1, 0), "(n,k)", _bands((2, 1, 2, 3), 0), (2, 3, 1)),
    )
]
