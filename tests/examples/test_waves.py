import sys

import numpy as np

from gradatim.examples import waves


def test_the_speed_is_recovered(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["waves", f"--out={tmp_path}", "--iterations=15"])
    waves.main()
    assert (tmp_path / "waves.png").read_bytes().startswith(b"\x89PNG")
    with np.load(tmp_path / "solution.npz") as saved:
        np.testing.assert_allclose(saved["speed"], saved["truth"], rtol=0.01)
