"""Each batching rule gives what a loop over the examples gives."""

import itertools

import numpy as np
import pytest

from gradatim import primitives as p
from gradatim.backends.numpy import to_python
from gradatim.ir import BOOL, Graph, array_type, placeholder

F64 = np.dtype("float64")
WINDOW = ((1, 1, 1), (2, 2, -2))

CASES = [
    (p.where, [((2, 3), BOOL), (2, 3), (2, 3)], {}),
    (p.convert, [(2,)], {"dtype": np.dtype("float32")}),
    (p.variable, [(2,)], {"tag": -1}),
    (p.stop_gradient, [(2,)], {}),
    (p.tanh, [()], {}),
    (p.sub, [(3,), (3,)], {}),
    (p.less, [(), ()], {}),
    (p.broadcast, [(3, 1)], {"shape": (3, 3, 2)}),
    (p.reshape, [(2, 3)], {"shape": (3, 2)}),
    (p.permute, [(2, 3, 4)], {"axes": (2, 0, 1)}),
    (p.slice_, [(2, 3)], {"window": WINDOW}),
    (p.pad, [(1, 2)], {"window": WINDOW, "shape": (2, 3)}),
    (p.concat, [(3, 1), (3, 2)], {"axis": 1}),
    (p.reduce_sum, [(2, 3, 4)], {"axes": (0, 2)}),
    (p.contract, [(3, 3), (3, 3)], {"left": (1, -1), "right": (-1, 0)}),
    (p.contract, [(3,), (3,)], {"left": (-1,), "right": (-1,)}),
    (p.contract, [(2, 3), (2, 4, 3)], {"left": (0, -1), "right": (0, 1, -1)}),
]


@pytest.mark.parametrize("size", [0, 1, 3])
@pytest.mark.parametrize(("primitive", "specs", "params"), CASES)
def test_a_batch_is_the_stack_of_its_examples(primitive, specs, params, size, rng):
    types = [array_type(*(s if s and isinstance(s[0], tuple) else (s, F64))) for s in specs]
    inputs = tuple(map(placeholder, types))
    node = primitive(*inputs, **params)
    one = to_python(Graph(inputs, (node,)))
    for flags in list(itertools.product([False, True], repeat=len(types)))[1:]:
        shapes = [(size,) * flag + type.shape for flag, type in zip(flags, types, strict=True)]
        values = [
            rng.integers(-1, 3, shape).astype(type.dtype)
            for shape, type in zip(shapes, types, strict=True)
        ]
        args = tuple(placeholder(array_type(v.shape, v.dtype)) for v in values)
        (result,) = to_python(Graph(args, (primitive.batch(node, args, size),)))(*values)
        assert (result.shape, result.dtype) == ((size, *node.shape), node.dtype)
        for i in range(size):
            example = [v[i, ...] if flag else v for v, flag in zip(values, flags, strict=True)]
            np.testing.assert_array_equal(result[i], one(*example)[0])


def test_every_primitive_has_a_rule():
    primitives = [x for x in vars(p).values() if isinstance(x, p.Primitive)]
    assert [x for x in primitives if type(x).batch is p.Primitive.batch] == []
