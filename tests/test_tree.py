import numpy as np
import pytest

import gradatim as gd


def test_map_pairs_leaves_by_key():
    result = gd.tree.map(max, {"a": [1, 5], "b": 2}, {"b": 7, "a": [3, 4]})
    assert result == {"a": [3, 5], "b": 7}
    assert gd.tree.leaves([result, None]) == [3, 5, 7]
    with pytest.raises(ValueError, match="one structure"):
        gd.tree.map(max, [1], [1, 2])


def test_ravel_goes_there_and_back_with_gradients():
    flat, unravel = gd.tree.ravel({"w": np.ones((2, 1), np.float32), "b": 3.0})
    assert flat.tolist() == [1, 1, 3]
    back = unravel(2 * flat)
    assert (back["w"].tolist(), back["w"].dtype, back["b"].item()) == ([[2], [2]], np.float32, 6)
    assert gd.func.grad(lambda v: unravel(v)["b"] ** 2)(flat).tolist() == [0, 0, 6]
    with pytest.raises(ValueError, match=r"expected the shape \(3,\), got \(2,\)"):
        unravel(np.ones(2))
