import numpy as np

from gradatim import primitives as p
from gradatim.ir import array_type, placeholder


def test_an_entry_of_a_stack_of_stacks_is_the_piece_itself():
    pieces = [placeholder(array_type((1,), np.dtype("float64"))) for _ in range(4)]
    rows = [p.reshape(p.concat(*pieces[i : i + 2], axis=0), shape=(1, 2)) for i in (0, 2)]
    matrix = p.concat(*rows, axis=0)
    for index, piece in enumerate(pieces):
        entry = p.slice_(matrix, window=((index // 2, 1, 1), (index % 2, 1, 1)))
        assert p.reshape(entry, shape=(1,)) is piece
