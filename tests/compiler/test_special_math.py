import mpmath
import numpy as np
import pytest
import scipy.special

import gradatim as gd
from gradatim import primitives as p
from gradatim.compiler.program import NativeProgram
from gradatim.compiler.target import Target, host
from gradatim.ir import Graph, array_type, placeholder

#: The function, its reference, and where its result underflows in each precision.
FITTED = {
    "erf": (lambda x: p.erf(x, order=0), mpmath.erf, {"float32": 5, "float64": 7}),
    "erfc": (p.erfc, mpmath.erfc, {"float32": 10.2, "float64": 27.3}),
    "ndtr": (lambda x: p.ndtr(x, order=0), mpmath.ncdf, {"float32": 14.3, "float64": 38.6}),
}
TARGETS = [host()]
if host().triple.startswith("x86"):
    TARGETS.append(Target(host().triple, "x86-64", ""))
EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, -2.5, 1e-40, 1e4, -1e4]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FITTED)
def test_is_within_four_ulps_over_the_whole_range(name, dtype, target, rng):
    function, reference, ends = FITTED[name]
    tiny = np.exp(rng.uniform(np.log(float(np.finfo(dtype).smallest_subnormal)), 0, 100))
    parts = [rng.uniform(-2, 2, 500), rng.uniform(-1, 1, 500) * ends[dtype], tiny]
    x = np.concatenate(parts).astype(dtype)
    node = placeholder(array_type(x.shape, x.dtype))
    (found,) = NativeProgram(Graph((node,), (function(node),)), target).bind({})(x)
    with mpmath.workprec(80):
        exact = [reference(float(value)) for value in x]
        ulps = np.spacing(np.abs(np.array([float(value) for value in exact]).astype(dtype)))
        pairs = zip(found.tolist(), exact, ulps.tolist(), strict=True)
        errors = np.array([float(abs(got - want) / ulp) for got, want, ulp in pairs])
    assert errors.max() <= 4, x[errors.argmax()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_edges_follow_scipy_inside_the_tiles(dtype):
    def everything(special, x, y):
        unary = "erf erfc erfinv ndtr gammaln digamma i0 i1 j0 j1 expit log_expit logit entr"
        unary += " erfcx log_ndtr ndtri gamma"
        return {
            **{name: getattr(special, name)(x) for name in unary.split()},
            **{name: getattr(special, name)(x, y) for name in ("xlogy", "xlog1py", "rel_entr")},
        }

    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid(EDGES, EDGES))
    found = gd.jit(lambda x, y: everything(gd.special, x, y), strict=True)(x, y)
    with np.errstate(all="ignore"):
        expected = everything(scipy.special, x, y)
    info = np.finfo(dtype)
    for name, value in expected.items():
        np.testing.assert_allclose(
            found[name].numpy(), value, 8 * info.eps, info.tiny, err_msg=name, strict=True
        )
