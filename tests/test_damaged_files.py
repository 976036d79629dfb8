import pytest
from damaged_files import damaged_checkpoint, damaged_program


@pytest.mark.parametrize(("attempt", "count"), [(damaged_checkpoint, 300), (damaged_program, 160)])
def test_a_damaged_file_loads_or_is_refused_by_name(attempt, count, tmp_path):
    loads = [attempt(seed, tmp_path / "file") for seed in range(count)]
    # If all were refused at the door, the reader behind it would go untested.
    assert 0.05 < sum(loads) / count < 0.6
