import pytest
from random_programs import RandomProgram


@pytest.mark.parametrize("seed", range(100))
def test_compiled_programs_agree_with_eager_mode(seed):
    RandomProgram(seed).check(["numpy", "native"] if seed < 25 else ["numpy"])
