import pytest
from random_programs import RandomProgram


@pytest.mark.parametrize("seed", range(60))
def test_compiled_programs_agree_with_eager_mode(seed):
    RandomProgram(seed).check(["numpy", "native"] if seed < 15 else ["numpy"])
