import functools

import pytest

import gradatim as gd


@pytest.fixture(params=["numpy", "native"])
def compiled(request):
    return functools.partial(gd.jit, backend=request.param)
