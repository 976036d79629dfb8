import sys

import numpy as np

import gradatim as gd
from gradatim.examples import conductivity


def test_the_mesh_solves_poissons_equation():
    mesh, wave = conductivity.Mesh(32), np.sin(np.pi * np.arange(1, 32) / 32)
    u = np.outer(wave, wave).reshape(-1, 1)
    mesh.loads = 2 * np.pi**2 * u / 32**2
    found = mesh.readings(gd.to_tensor(np.full((32, 32), np.log(4))))
    np.testing.assert_allclose(found, u[mesh.sensors] / 4, rtol=3e-3)


def test_the_conductivity_is_recovered(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["conductivity", f"--out={tmp_path}", "--iterations=40"])
    conductivity.main()
    assert (tmp_path / "conductivity.png").read_bytes().startswith(b"\x89PNG")
    with np.load(tmp_path / "solution.npz") as saved:
        np.testing.assert_allclose(saved["k"], np.exp(conductivity.exact(32)), rtol=0.08)
