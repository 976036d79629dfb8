import os
import subprocess
import sys

import pytest

SCRIPT = """
import numpy as np, gradatim as gd
from gradatim.compiler.run.machine import Module
x = np.linspace(-1, 1, 600).reshape(-1, 3)
assert np.allclose(gd.jit(lambda x: gd.tanh(x).T @ x)(x), np.tanh(x).T @ x)
print(Module.generated)
"""


def start(directory, home, prelude=""):
    env = os.environ | {"GRADATIM_CACHE_DIR": str(directory), "XDG_CACHE_HOME": str(home)}
    return subprocess.Popen(
        [sys.executable, "-B", "-c", prelude + SCRIPT], env=env, stdout=subprocess.PIPE
    )


def modules_generated(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return int(output)


def test_a_later_process_generates_nothing_and_a_damaged_entry_costs_a_recompile(tmp_path):
    together = [start(tmp_path, tmp_path) for _ in range(2)]
    assert sum(map(modules_generated, together)) > 0
    assert modules_generated(start(tmp_path, tmp_path)) == 0
    for entry in (tmp_path / "kernels").iterdir():
        content = entry.read_bytes()
        entry.write_bytes(content[:200] + bytes(100) + content[300:-7])
    assert modules_generated(start(tmp_path, tmp_path)) > 0
    assert modules_generated(start(tmp_path, tmp_path)) == 0


def test_a_cache_that_is_off_or_unusable_stores_nothing(tmp_path):
    (tmp_path / "file").touch()
    for directory in ("", tmp_path / "file"):
        assert modules_generated(start(directory, tmp_path)) > 0
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="there are no POSIX permissions")
def test_code_is_not_loaded_from_a_folder_that_others_can_write_to(tmp_path):
    modules_generated(start(tmp_path, tmp_path))
    assert (tmp_path / "kernels").stat().st_mode & 0o077 == 0
    (tmp_path / "kernels").chmod(0o777)
    assert modules_generated(start(tmp_path, tmp_path)) > 0


@pytest.mark.skipif(sys.platform == "win32", reason="there is no limit on a file's size")
def test_a_full_disk_costs_a_recompile_and_leaves_no_part_of_an_entry(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert modules_generated(start(tmp_path, tmp_path, no_room)) > 0
    assert not list((tmp_path / "kernels").iterdir())
