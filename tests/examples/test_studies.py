"""Each example meets its target in far fewer iterations than its default."""

import importlib
import sys

import numpy as np
import pytest

import gradatim as gd
from gradatim.examples import forces, oscillator


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run_example(name, iterations, **sizes):
        module = importlib.import_module(f"gradatim.examples.{name}")
        for constant, size in sizes.items():
            monkeypatch.setattr(module, constant, size)
        monkeypatch.setattr(sys, "argv", [name, f"--out={tmp_path}", f"--iterations={iterations}"])
        module.main()
        printed, progress = capsys.readouterr()
        assert "training" in progress and "error" in printed
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        with np.load(tmp_path / "solution.npz") as saved:
            return dict(saved)

    return run_example


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def test_beam(run):
    saved = run("beam", 25)
    x = saved["x"]
    assert error(saved["u"], -(x**2) * (6 - 4 * x + x**2) / 24) < 1e-6


def test_plate(run):
    saved = run("plate", 25, INSIDE=200)
    waves = np.outer(np.sin(np.pi * saved["x"] / 2), np.sin(np.pi * saved["y"] / 3))
    assert error(saved["w"], waves / (np.pi**4 * (1 / 4 + 1 / 9) ** 2)) < 1e-4


def test_inverse_comes_near_from_coefficients_that_are_wrong_by_factors_of_two_and_six(run):
    saved = run("inverse", 35, SAMPLES=3000, POINTS=1500, CANDIDATES=10_000)
    assert saved["speed"] == pytest.approx(1, rel=0.02)
    assert saved["viscosity"] == pytest.approx(0.01 / np.pi, rel=0.2)


def test_helium(run):
    found = run("helium", 8, WALKERS=512, FINAL_DRAWS=10)
    assert abs(found["energy"] + 2.903724) < 2e-3 and 0 < found["uncertainty"] < 1e-3


def test_oscillator(run):
    differences = np.diff(np.eye(10), axis=0)
    stiffness = np.eye(10) + oscillator.COUPLING * differences.T @ differences
    truth = np.sqrt(np.linalg.eigvalsh(stiffness)).sum() / 2
    assert oscillator.exact() == pytest.approx(truth, rel=1e-14)
    assert run("oscillator", 12, WALKERS=1000)["energy"] == pytest.approx(truth, rel=1e-3)


def test_forces(run):
    saved = run("forces", 30, CLUSTERS=60)
    x = gd.to_tensor(saved["positions"], stop_gradient=False)
    atoms = range(forces.ATOMS)
    squares = [gd.sum((x[..., i] - x[..., j]) ** 2, axis=1) for i in atoms for j in range(i)]
    (slopes,) = gd.grad(sum(4 * (s**-6 - s**-3) for s in squares), x)
    assert len(x) == 60 and error(saved["forces"], -slopes.numpy()) < 1e-4
