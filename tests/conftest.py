import gc

import numpy as np
import pytest

import gradatim as gd


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every trial of each operator")


@pytest.fixture(autouse=True, scope="session")
def no_disk_cache():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADATIM_CACHE_DIR", "")
        yield


@pytest.fixture(autouse=True)
def small_heap():
    """Hide what earlier tests and imports left from the collector, which would keep scanning it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["eager", "numpy", "native"])
def mode(request):
    """Wraps a function to run eagerly, or compiled for one backend, on copies of arrays."""
    eager = request.param == "eager"

    def copied(value):
        if not isinstance(value, np.ndarray):
            return value
        return gd.to_tensor(value) if eager else value.copy(order="K")

    def wrap(function):
        function = function if eager else gd.jit(function, backend=request.param)
        return lambda *args: function(*map(copied, args))

    return wrap


@pytest.fixture
def rng():
    return np.random.default_rng(0)
