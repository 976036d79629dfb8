import json

import pytest
from damaged_files import damaged_checkpoint, damaged_program

import gradatim as gd
from gradatim.static import container


@pytest.mark.parametrize(("attempt", "count"), [(damaged_checkpoint, 300), (damaged_program, 300)])
def test_a_damaged_file_loads_or_is_refused_by_name(attempt, count, tmp_path):
    loads = [attempt(seed, tmp_path / "file") for seed in range(count)]
    # If all were refused at the door, the reader behind it would go untested.
    assert 0.05 < sum(loads) / count < 0.6


def test_an_indexed_axis_past_the_limit_is_refused(tmp_path):
    with gd.static.program_guard(gd.static.Program()) as program:
        y = gd.take(gd.static.data("x", [3]), gd.static.data("index", [2], "int64"))
    gd.prim.orig2prim(program)
    gd.static.save(program, tmp_path / "file", [y])
    _, text, arrays = container.read(tmp_path / "file")
    altered = json.loads(text.replace(b'"size":3', b'"size":%d' % 2**64))
    container.write(tmp_path / "file", altered, arrays)
    with pytest.raises(ValueError, match="too large"):
        gd.static.load(tmp_path / "file")


def test_the_primitive_that_converts_refuses_to_drop_an_imaginary_part():
    with pytest.raises(TypeError, match="would lose a part of complex128"):
        gd.prim.ops.convert_p(gd.to_tensor([2.5 + 1j]), dtype="int64")
