"""Ctrl-C at any line leaves a training step whole or untaken, and everything working."""

import copy
import gc
import itertools
import linecache
import signal
import sys

import numpy as np
import pytest

import gradatim as gd
from gradatim.core.context import grad_enabled, is_library_file, recorder

POINTS = np.linspace(-1, 1, 6).reshape(3, 2)


def raising():
    raise KeyboardInterrupt


def signalling():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def can_be_interrupted(frame):
    code = frame.f_code
    # A lock's `with` has a line event as it ends, but Python handles no signal there.
    locks = linecache.getline(code.co_filename, frame.f_lineno).strip().endswith(("lock:", "held:"))
    # Python discards what a finaliser raises, as it may in closing a generator.
    return not locks and code.co_name not in ("<genexpr>", "__del__")


def watching_lines(call, on_line, files):
    def trace(frame, event, arg):
        path = frame.f_code.co_filename
        if not is_library_file(path) or not any(part in path for part in files):
            return None
        if event == "line" and can_be_interrupted(frame):
            on_line((path, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)


def interruptions(prepare, press=raising, files=("",), repeats=2):
    """Interrupt what `prepare` gives at the first `repeats` visits to each line, and the last."""
    visits = {}
    counter = itertools.count()
    watching_lines(prepare(), lambda line: visits.setdefault(line, []).append(next(counter)), files)
    pressed = []
    for moment in sorted({at for ats in visits.values() for at in (*ats[:repeats], ats[-1])}):

        def on_line(line, moment=moment, counter=itertools.count()):  # noqa: B008
            if next(counter) == moment:
                pressed.append(line)
                press()

        call, count = prepare(), len(pressed)
        try:
            watching_lines(call, on_line, files)
        except KeyboardInterrupt:
            pass
        else:
            assert len(pressed) == count, f"Ctrl-C was lost at {pressed[-1]}"
            continue
        modes = grad_enabled.get(), recorder.get(), sys.getprofile(), gc.isenabled()
        assert modes == (True, None, None, True), pressed[-1]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        yield pressed[-1]
    assert len(pressed) > 30


class Training:
    def __init__(self, optimizer):
        gd.seed(0)
        self.net = gd.nn.Linear(2, 2)
        self.optimizer = optimizer(self.net.parameters())

    def loss(self, x=POINTS):
        return gd.mean((gd.tanh(self.net(x)) - 0.5) ** 2 * gd.exp(x))

    def state(self):
        return copy.deepcopy((self.net.state_dict(), self.optimizer.state_dict()))

    def restore(self, state):
        self.net.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])

    def numbers(self):
        leaves = gd.tree.leaves(self.state())
        return [x.tolist() if isinstance(x, gd.Tensor | np.ndarray) else x for x in leaves]


def check_steps(training, step, count=1, **how):
    """After any interruption, some whole number of steps is taken, and the next one is right."""
    step(1)
    start, states = training.state(), [training.numbers()]
    for _ in range(count + 1):
        step(1)
        states.append(training.numbers())

    def prepare():
        training.restore(start)
        return lambda: step(count)

    seen = set()
    for line in interruptions(prepare, **how):
        assert training.numbers() in states[:-1], line
        seen.add(taken := states.index(training.numbers()))
        step(1)
        assert training.numbers() == states[taken + 1], line
    assert seen == set(range(count + 1))


def test_a_compiled_step_is_whole():
    training = Training(gd.optim.Adam)
    step = gd.jit(lambda x: training.optimizer.minimize(training.loss(x)))
    check_steps(training, lambda _: step(POINTS))


def test_an_eager_step_is_whole():
    training = Training(gd.optim.Adam)

    def step(_):
        training.optimizer.clear_grad()
        training.optimizer.step(lambda: training.loss().backward())

    check_steps(training, step, files=("optim", "context", "interrupts", "engine", "indexing"))


def test_a_static_step_is_whole():
    training, program, executor = Training(gd.optim.Adam), gd.static.Program(), gd.static.Executor()
    with gd.static.program_guard(program):
        training.optimizer.minimize(training.loss(gd.static.data("x", [3, 2], "float64")))
    check_steps(training, lambda _: executor.run(program, {"x": POINTS}))


@pytest.mark.parametrize("optimizer", [gd.optim.LBFGS, gd.optim.SSBroyden])
def test_an_iteration_is_whole_with_its_curvature(optimizer):
    training = Training(optimizer)

    def run(count):
        training.optimizer.run(training.loss, max_iter=count)

    check_steps(training, run, press=signalling, files=("optim", "curvature", "interrupts"))


def test_an_iteration_is_whole_with_its_damping():
    training = Training(gd.optim.LevenbergMarquardt)

    def residuals():
        return gd.tanh(training.net(POINTS)) - POINTS**2

    def run(count):
        training.optimizer.run(residuals, max_iter=count)

    check_steps(training, run, press=signalling, files=("optim", "interrupts"), repeats=1)


def test_a_function_works_after_its_first_call_was_interrupted():
    weight = gd.to_tensor(1.0, stop_gradient=False)
    compiled = None

    def slope(x):
        return gd.grad(gd.sum(gd.sin(weight * x)), weight)[0]

    def prepare():
        nonlocal compiled
        compiled = gd.jit(slope, backend="numpy")
        return lambda: compiled(POINTS + 1)

    prepare()()
    files = ("jit.py", "call.py", "context", "collector", "interrupts", "engine")
    expected = np.sum((POINTS + 1) * np.cos(POINTS + 1))
    for line in interruptions(prepare, files=files, repeats=0):
        assert compiled(POINTS + 1).item() == pytest.approx(expected), line
