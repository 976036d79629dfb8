import pytest
from random_loops import report


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_agrees_with_python(seed):
    assert report(seed) is None


def test_a_branch_that_no_step_of_its_loop_decides():
    assert report(1027, "gradient") is None
