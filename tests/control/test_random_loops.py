import pytest
from random_loops import report


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_agrees_with_python(seed):
    assert report(seed) is None
