import json
import os
from pathlib import Path

import numpy as np
import pytest
from static_programs import assert_close, assert_every_spelling_gives, run, variable

import gradatim as gd
from gradatim.static import container, load, save

VERSION_1 = Path(__file__).with_name("version1.gradatim")
W = np.array([[0.5], [-1.5]])


def small_program():
    w = gd.nn.Parameter(W)
    with gd.static.program_guard(gd.static.Program()) as program:
        x = variable("x", [None, 2])
        y = gd.tanh(x @ w)
        (dx,) = gd.static.gradients(y, x)
        loss = gd.mean(dx[1:] ** 2)
    return program, [y, dx, loss]


def in_closed_form(x):
    dx = W.T / np.cosh(x @ W) ** 2
    return [np.tanh(x @ W), dx, np.mean(dx[1:] ** 2)]


@pytest.fixture
def path(tmp_path):
    program, fetches = small_program()
    save(program, tmp_path / "program", fetches)
    return tmp_path / "program"


@pytest.mark.parametrize("transform", [lambda program: None, gd.prim.orig2prim, gd.prim.prim2orig])
def test_a_program_comes_back_with_its_derivatives(tmp_path, switch, transform, rng):
    program, fetches = small_program()
    transform(program)
    save(program, tmp_path / "program", fetches)
    loaded, fetches = load(tmp_path / "program")
    assert str(loaded) == str(program)
    x = rng.normal(size=(5, 2))
    assert_close(run(loaded, fetches, "native", x=x), in_closed_form(x))


@pytest.mark.parametrize("transform", [lambda program: None, gd.prim.prim2orig])
def test_a_loaded_program_can_be_differentiated_further(tmp_path, switch, transform):
    w, points = gd.nn.Parameter(np.array(3.0)), np.array([0.5, 2.0])
    with gd.static.program_guard(gd.static.Program()) as program:
        x = variable("x", [None])
        a, b = w * x, w * x
        y = a**2 * b * x.detach()
        fetches = [y, x, a, *gd.static.gradients(y, x)]
    transform(program)
    for _ in range(2):
        save(program, tmp_path / "program", fetches)
        program, fetches = load(tmp_path / "program")
    y, x, a, dx = fetches
    with gd.static.program_guard(program):
        found = gd.static.gradients(y, [a, *program.parameters()]) + gd.static.gradients(dx, x)
        found += gd.static.forward_grad(y, x)
    expected = [18 * points**3, 27 * np.sum(points**4), 162 * points**2, 81 * points**3]
    assert_every_spelling_gives(program, found, expected, x=points)


def test_a_loaded_fetch_refuses_a_derivative_that_needs_python(tmp_path):
    halved = gd.func.custom_jvp(lambda x: x)
    halved.defjvp(lambda xs, ts: (xs[0], ts[0] / 2))
    with gd.static.program_guard(gd.static.Program()) as program:
        x = variable("x", [2])
        hooked = 2 * x
        hooked.register_hook(lambda gradient: -gradient)
        shifted = hooked + 1
        fetches = [x, x * x, shifted, shifted * x, halved(x) * x]
    for _ in range(2):
        save(program, tmp_path / "program", fetches)
        program, fetches = load(tmp_path / "program")
    x, square, *others = fetches
    with gd.static.program_guard(program):
        for other in others:
            with pytest.raises(TypeError, match="before saving"):
                gd.static.gradients(other + square, x)
            with pytest.raises(TypeError, match="not saved"):
                gd.static.forward_grad(other + square, x)
        found = gd.static.gradients(others[0].detach() * square, x)
        found += gd.static.gradients(others[0] ** 2, others[0])
    assert_close(run(program, found, x=[1.0, 2.0]), [[6, 20], [6, 10]])


def test_a_file_of_version_1_still_runs(rng):
    x = rng.normal(size=(3, 2))
    assert_close(run(*load(VERSION_1), x=x), in_closed_form(x))


def test_the_packed_factors_of_version_1_still_run(rng, tmp_path):
    a, z = rng.normal(size=(2, 9, 9)), rng.normal(size=(9, 9)) + 1j * rng.normal(size=(9, 9))
    gradient = np.linalg.inv(a).mT + (a == a.max())
    expected = [*np.linalg.qr(a), a, *np.linalg.slogdet(a), *np.linalg.slogdet(z), gradient]
    program, fetches = load(VERSION_1.with_name("packed1.gradatim"))
    assert_close(run(program, fetches, a=a, z=z), expected)
    save(program, tmp_path / "program", fetches)
    assert_close(run(*load(tmp_path / "program"), a=a, z=z), expected)


def test_a_file_of_version_2_still_runs(rng):
    a = rng.normal(size=(3, 2))
    assert_close(run(*load(VERSION_1.with_name("version2.gradatim")), a=a), np.linalg.qr(a))


def test_a_loaded_operator_with_several_results_can_be_transformed(tmp_path, without_prim):
    with gd.static.program_guard(gd.static.Program()) as program:
        x, y = variable("x", [None]), variable("y", [None])
        save(program, tmp_path / "program", gd.static.gradients(x * y, [x, y]))
    assert_every_spelling_gives(*load(tmp_path / "program"), [[3], [2]], x=[2.0], y=[3.0])


def test_training_goes_on_from_where_it_was_saved(tmp_path, switch, rng):
    net, x = gd.nn.MLP([2, 3, 1]), rng.normal(size=(4, 2))
    with gd.static.program_guard(gd.static.Program()) as program:
        loss = gd.mean(net(variable("x", [None, 2])) ** 2)
        gd.optim.Adam(net.parameters(), lr=0.1).minimize(loss)
    run(program, [], x=x)
    save(program, tmp_path / "program", [loss])
    loaded, fetches = load(tmp_path / "program")
    resumed = [run(loaded, fetches, x=x)[0] for _ in range(3)]
    assert_close(resumed, [run(program, [loss], x=x)[0] for _ in range(3)])
    assert resumed[0] != resumed[2]


def test_every_truncation_and_every_changed_byte_is_refused(path):
    content = path.read_bytes()
    for position in [*range(40), *range(40, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:position])
        with pytest.raises(ValueError, match="program is truncated"):
            load(path)
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        )
        with pytest.raises(ValueError, match=r"altered|newer|not a program|truncated"):
            load(path)


def test_a_newer_file_says_so(path):
    content = path.read_bytes()
    path.write_bytes(content[:8] + b"\3" + content[9:])
    with pytest.raises(ValueError, match="version 3, which is newer"):
        load(path)


def node(description, name):
    return next(entry for entry in description["nodes"] if entry.get("primitive") == name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: node(d, "tanh_p").update(primitive="tank_p"), "no primitive 'tank_p'"),
        (lambda d: node(d, "tanh_p").update(args=[99]), "entry 99"),
        (lambda d: node(d, "tanh_p").update(args=[-1]), "entry -1"),
        (lambda d: node(d, "tanh_p").update(args=[0, 0]), "tanh_p takes 1 operands"),
        (lambda d: node(d, "tanh_p").update(params={"axis": 0}), "keywords"),
        (lambda d: node(d, "contract_p")["params"].update(left=[0, 1.0]), "an integer"),
        (lambda d: d["parameters"][0].update(shape=[1, 2]), "can't contract"),
        (lambda d: d["feeds"][0].update(dtype="object"), "no dtype 'object'"),
        (lambda d: d["parameters"][0].update(offset=10**6), "offset"),
        (lambda d: d["parameters"][0].update(shape=[-1, 1]), "negative"),
        (lambda d: d.update(updates=[[1, 0]]), "writes float64"),
        (lambda d: d["history"].update(variables=[[9, 0, []]]), "entry 9"),
        (lambda d: d["history"].update(variables=[[0, 0, []]]), "its history has"),
        (lambda d: d.pop("fetches"), "fetches"),
    ],
)
def test_a_whole_file_with_a_wrong_program_is_refused(path, change, message):
    _, text, arrays = container.read(path)
    description = json.loads(text)
    change(description)
    container.write(path, description, arrays)
    with pytest.raises(ValueError, match=f"valid program.*{message}"):
        load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    content, (program, fetches) = path.read_bytes(), small_program()
    with pytest.raises(ValueError, match="another program"):
        save(gd.static.Program(), path, fetches)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(program, path, fetches[:1])
    with gd.static.program_guard(program):
        noise = gd.random.normal(0.0, 1.0, (2,))
    with pytest.raises(ValueError, match="random"):
        save(program, path, [noise])
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]
