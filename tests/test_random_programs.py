import dataclasses
import signal

import pytest
from long_run import run
from random_programs import Program, fault_in, generated, shrunk
from random_programs.modes import MODES

_COUNTS = {"tiny": 40, "assorted": 20, "table": 16, "physics": 8, "large": 4, "particles": 8}


@pytest.mark.parametrize(
    ("kind", "seed"), [(kind, seed) for kind, count in _COUNTS.items() for seed in range(count)]
)
def test_a_random_program_is_right_in_each_mode(kind, seed):
    program = generated(seed, kind)
    fault = fault_in(program)
    assert fault is None, f"{fault}\n{shrunk(program)}"


def test_a_seed_always_gives_the_same_script_and_it_runs(capsys):
    assert str(generated(3, "table")) == str(generated(3, "table"))
    exec(str(generated(3, "table")), {})
    assert "Tensor" in capsys.readouterr().out


def program_of(*texts, modes=()):
    values = {f"v{index}": text for index, text in enumerate(texts)}
    inputs = {"x0": "draw.reals('x0', (37, 2))"}
    return Program(0, "float64", inputs, ("x0",), values, tuple(values)[-1:], modes)


def test_differences_find_a_slightly_wrong_second_derivative():
    def with_factor(factor):
        first = "grad([v0], [x0], None, create_graph=True)[0]"
        second = "grad([v2], [x0], None, create_graph=True)[0]"
        return program_of("xp.sin(x0)", first, f"cubed(v1, {factor})", second)

    assert fault_in(with_factor(1)) is None
    fault = fault_in(with_factor(1.00001))
    assert fault.where == "differences" and fault.detail.startswith("v3")


def test_a_slightly_wrong_mode_is_found_and_shrunk(monkeypatch):
    def wrong_cosine(program):
        values = {n: t.replace("xp.cos(", "xp.cos(1e-10 + ") for n, t in program.values.items()}
        return MODES["eager"](dataclasses.replace(program, values=values))

    monkeypatch.setitem(MODES, "wrong", wrong_cosine)
    texts = "xp.tanh(x0)", "v0 * x0", "xp.cos(v1) + v0", "v2.sum(axis=1)"
    program = program_of(*texts, modes=("numpy", "wrong"))
    assert fault_in(program)[:2] == ("wrong", "value")
    small = shrunk(program)
    assert [text.strip("()") for text in small.values.values()] == ["xp.cos(x0"]
    assert small.arrays()["x0"].shape == (2, 2)


def test_a_jump_at_the_level_of_rounding_is_no_fault(monkeypatch):
    def other_rounding(program):
        values = program.values | {"v0": "x0 * 0.1 * 10"}
        return MODES["eager"](dataclasses.replace(program, values=values))

    monkeypatch.setitem(MODES, "other", other_rounding)
    program = program_of("x0 * 1", "xp.sign(v0 - x0)", modes=("other",))
    assert other_rounding(program)[0].any() and fault_in(program) is None


def test_what_cancels_in_a_backward_pass_is_no_fault():
    # A softmax sums to one, so its derivatives are large terms that add up to zero.
    first = "grad([v0], [x0], None, create_graph=True)[0]"
    second = "grad([v1], [x0], None, create_graph=True)[0]"
    program = program_of("xp.special.softmax(xp.sin(xp.exp(x0) ** 3), axis=-1)", first, second)
    program = dataclasses.replace(program, dtype="float32", modes=("eager",))
    assert MODES["eager"](program)[0].any() and fault_in(program) is None


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there is no timer to end a hang")
def test_a_long_run_logs_its_faults_and_resumes(tmp_path):
    tried, log = [], tmp_path / "log"

    def report(seed):
        tried.append(seed)
        return "wrong" if seed == 3 else None

    assert [run(report, range(2, stop), log) for stop in (5, 7, 7)] == [1, 0, 0]
    assert tried == [2, 3, 4, 5, 6] and "FAULT at seed 3: wrong" in log.read_text()
