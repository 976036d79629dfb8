import numpy as np
import pytest

import gradatim as gd

FLAT, COLUMN = np.ones(3), np.ones((3, 1))


@pytest.mark.parametrize(
    "function", [gd.subtract, gd.hypot, gd.greater, lambda a, b: gd.where(a > 0, 1.0, b)]
)
def test_rows_that_meet_a_column_give_a_warning(function):
    with pytest.warns(UserWarning, match="pairs every row"):
        gd.jit(function, backend="numpy")(FLAT.astype("float32"), COLUMN)


def test_a_bias_as_long_as_the_batch_gives_none():
    layer = gd.nn.Linear(1, 3)
    _, slope = gd.jit(lambda x: gd.func.jvp(layer, (x,), (x,)), backend="numpy")(COLUMN)
    assert slope.tolist() == [layer.weight[:, 0].tolist()] * 3
