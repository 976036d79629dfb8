import os
import stat

import pytest

import gradatim as gd

on_posix = pytest.mark.skipif(os.name != "posix", reason="there are no modes or named pipes")


@on_posix
def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    path = tmp_path / "weights"
    path.touch(0o600)
    gd.save(1, path)
    assert gd.load(path) == 1 and stat.S_IMODE(path.stat().st_mode) == 0o600


@on_posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        gd.save("sent", pipe)
        (tmp_path / "copy").write_bytes(reader.read())
    assert pipe.is_fifo() and gd.load(tmp_path / "copy") == "sent"


def test_a_folder_is_refused_and_nothing_is_left_beside_it(tmp_path):
    (folder := tmp_path / "run").mkdir()
    with pytest.raises(IsADirectoryError if os.name == "posix" else PermissionError):
        gd.save(1, folder)
    assert list(tmp_path.iterdir()) == [folder]
