import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import gradatim as gd

VERSION_1 = Path(__file__).with_name("version1.safetensors")


def sample():
    return {
        "tensors": [gd.to_tensor(np.arange(6.0).reshape(2, 3)).T, gd.to_tensor([1 + 2j])],
        "arrays": (np.arange(6, dtype=np.int16)[::-2], np.zeros((0, 3)), np.array(True)),
        "scalars": [np.float32(0.1), np.float64(2), np.complex64(1j), np.float16(3)],
        "plain": [None, True, 2**100, -0.0, float("nan"), float("inf"), 1 - 1j, "π", [], {}],
        "keys": {1: np.ones(1), "1": np.zeros(1), (None, 2.5): ()},
    }


def spelled(tree):
    """Everything about a tree that must survive: types, order, shapes and bits."""
    if isinstance(tree, dict):
        return [(repr(key), spelled(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [spelled(item) for item in tree]
    if hasattr(tree, "dtype"):
        return type(tree), tree.dtype, tree.shape, np.asarray(tree).tobytes()
    return repr(tree)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(
    "tree", [sample(), None, np.ones(2), {"__metadata__": np.ones(1), "\ud800": np.ones(2)}]
)
def test_a_tree_comes_back_as_it_was(tree, path):
    gd.save(tree, str(path))
    assert spelled(gd.load(path)) == spelled(tree)


def test_a_parameter_comes_back_as_its_value_and_big_endian_numbers_as_numbers(path):
    gd.save([gd.nn.Parameter([1.5]), np.array([1, 2], ">i4")], path)
    tensor, array = gd.load(path)
    assert tensor.stop_gradient and tensor.tolist() == [1.5] and array.tolist() == [1, 2]


def test_a_file_of_the_first_version_loads_and_its_optimisers_go_on():
    saved = gd.load(VERSION_1)
    assert spelled(saved["sample"]) == spelled(sample())
    for name, (start, state, end) in saved["runs"].items():
        x = gd.nn.Parameter(start)
        optimizer = getattr(gd.optim, name)([x])
        optimizer.load_state_dict(state)
        if name == "Adam":
            optimizer.minimize(gd.sum(x**4))
        else:
            optimizer.run(lambda x: gd.sum(x**4), x, max_iter=1)
        np.testing.assert_allclose(x.numpy(), end.numpy(), rtol=1e-12)
    assert list(saved["runs"]) == ["Adam", "LBFGS", "SSBroyden"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_weights_cross_to_and_from_pytorch(dtype, path, rng):
    theirs, ours = torch.nn.Linear(3, 2).to(dtype), gd.nn.Linear(3, 2)
    safetensors.torch.save_file(theirs.state_dict(), path, {"format": "pt"})
    assert gd.load(path)["weight"].dtype == gd.float32
    ours.load_state_dict(gd.load(path))
    x = rng.normal(size=(4, 3))
    expected = theirs.double()(torch.tensor(x)).detach().numpy()
    np.testing.assert_allclose(ours(x).numpy(), expected, rtol=1e-13)
    gd.save(ours.state_dict(), path)
    assert torch.equal(safetensors.torch.load_file(path)["weight"], theirs.weight)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    gd.save([1], path)
    cycle = []
    cycle.append(cycle)
    for tree, error, message in [
        ({"a": [gd.nn.Linear(1, 1)]}, TypeError, r"tree\['a'\]\[0\] is a Linear.*state_dict"),
        (np.array(["text"]), TypeError, "dtype <U4"),
        (cycle, ValueError, "contains itself"),
    ]:
        with pytest.raises(error, match=message):
            gd.save(tree, path)

    def full_disk(_):
        raise OSError("No space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        gd.save([2], path)
    assert gd.load(path) == [1] and list(path.parent.iterdir()) == [path]


def test_a_truncated_file_says_so(path):
    gd.save({"w": np.ones(3)}, path)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            gd.load(path)


def test_newer_and_foreign_files_are_named(path):
    safetensors.numpy.save_file({}, path, {"gradatim.version": "2"})
    with pytest.raises(ValueError, match="version 2, which is newer"):
        gd.load(path)
    safetensors.torch.save_file({"w": torch.zeros(2, dtype=torch.float8_e5m2)}, path)
    with pytest.raises(ValueError, match=r"'w'.*F8_E5M2"):
        gd.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "")
    with pytest.raises(ValueError, match=r"torch\.save"):
        gd.load(path)
    path.write_text("These are not the weights.")
    with pytest.raises(ValueError, match="not a safetensors file"):
        gd.load(path)


def test_a_file_for_another_model_leaves_the_model(path):
    gd.save(gd.nn.MLP([2, 4, 1]).state_dict(), path)
    model = gd.nn.MLP([2, 4, 3])
    before = spelled(model.state_dict())
    with pytest.raises(ValueError, match=r"layers.1.weight.*\(1, 4\).*\(3, 4\)"):
        model.load_state_dict(gd.load(path))
    assert spelled(model.state_dict()) == before


def test_altered_bytes_are_refused_or_change_nothing(path, rng):
    gd.save(sample(), path)
    content, refused = np.fromfile(path, np.uint8), 0
    for _ in range(600):
        altered, places = content.copy(), rng.integers(len(content), size=rng.integers(1, 3))
        altered[places] ^= 1 << rng.integers(8, size=len(places), dtype=np.uint8)
        altered.tofile(path)
        try:
            loaded = gd.load(path)
        except ValueError as error:
            refused += str(path) in str(error)
        else:
            assert spelled(loaded) == spelled(sample())
    assert refused > 590


def test_a_header_of_odd_values_raises_only_value_error(path, rng):
    odd = [
        None,
        -1,
        2**70,
        1e999,
        "F32",
        "BF16",
        [],
        [0, 8],
        [2],
        [0] * 70,
        [0, 2**62],
        {},
        {"a": 1},
    ]
    for _ in range(400):
        entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
        header = {"w": entry, "__metadata__": {}}
        holder = (entry, header, header["__metadata__"])[rng.integers(3)]
        keys = list(holder) or ["gradatim.version", "gradatim.tree"]
        holder[keys[rng.integers(len(keys))]] = odd[rng.integers(len(odd))]
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
        try:
            assert gd.load(path)["w"].tolist() == [0, 0]
        except ValueError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize("tree", [[0.5] * 1000, {"é" * 1100: None}, [np.ones(1)] * 40])
def test_a_header_past_the_limit_is_refused_and_the_old_file_stays(tree, tmp_path, monkeypatch):
    monkeypatch.setattr("gradatim.io.container._LARGEST_HEADER_BYTES", 2000)
    path = tmp_path / "state"
    gd.save(np.ones(1000), path)
    with pytest.raises(ValueError, match=r"safetensors header.*lists into arrays"):
        gd.save(tree, path)
    assert gd.load(path).sum() == 1000 and list(tmp_path.iterdir()) == [path]
