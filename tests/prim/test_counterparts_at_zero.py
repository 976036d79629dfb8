import numpy as np

import gradatim as gd


def run_after_prim2orig(function, points, further_orders):
    with gd.static.program_guard(gd.static.Program()) as program:
        x = gd.static.data("x", [len(points)], "float64")
        x.stop_gradient = False
        (y,) = gd.static.gradients([function(x)], [x])
        gd.prim.prim2orig()
        for _ in range(further_orders):
            (y,) = gd.static.gradients([y], [x])
    return gd.static.Executor().run(program, {"x": np.array(points)}, [y])[0]


def test_tanh_keeps_its_third_derivative_at_zero():
    np.testing.assert_allclose(run_after_prim2orig(gd.tanh, [0.0, -0.0], 2), -2, rtol=1e-14)


def test_abs_keeps_its_slope():
    assert run_after_prim2orig(gd.abs, [-2.0, 0.0, 3.0], 0).tolist() == [-1, 0, 1]
