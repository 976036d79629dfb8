"""A size of None: each answer is that of eager mode, or an error."""

import numpy as np
import pytest

import gradatim as gd
from gradatim.tracing import plans

#: Each with the row counts that it must serve. It may refuse the others.
FUNCTIONS = {
    "last": (lambda x: x[-3:], (3, 6)),
    "first": (lambda x: x[:3].sum(0), (3, 6)),
    "last of the last": (lambda x: x[-3:][-1], (3, 6)),
    "inner": (lambda x: x[1:-1], (2, 3, 6)),
    "downward": (lambda x: x[2:0:-1], (3, 6)),
    "gradient": (lambda x: gd.func.grad(lambda y: gd.sum(y[-3:] ** 2))(x), (3, 6)),
    "squeeze": (lambda x: gd.squeeze(x[:, :1]), (0, 2, 3, 6)),
    "linspace": (lambda x: gd.linspace(2.0, 5.0, x.shape[0]), (1, 2, 3, 6)),
    "norm": (lambda x: gd.linalg.norm(x), (1, 2, 3, 6)),
}


def static(function, _):
    program, executor = gd.static.Program(), gd.static.Executor("numpy")
    with gd.static.program_guard(program):
        result = function(gd.static.data("x", [None, 2]))
    return lambda x: executor.run(program, {"x": x}, [result])[0]


def exported(function, folder):
    runtime = pytest.importorskip("onnxruntime")
    gd.export.to_onnx(function, (np.ones((5, 2)),), folder / "model.onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(folder / "model.onnx", options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


@pytest.mark.parametrize("make", [static, exported])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_few_rows_are_right_or_raise(name, make, tmp_path, rng):
    function, served = FUNCTIONS[name]
    run = make(function, tmp_path)
    for n in (6, 3, 2, 1, 0):
        x = rng.normal(size=(n, 2))
        if n not in served:
            with pytest.raises(Exception, match=r"don't fit the program|ONNXRuntimeError"):
                run(x)
            continue
        expected = function(gd.to_tensor(x)).numpy()
        np.testing.assert_allclose(run(x), expected, rtol=1e-14, strict=True)


@pytest.mark.parametrize("make", [static, exported])
@pytest.mark.parametrize(
    "question", [lambda n: n == 1, lambda n: n != 1, lambda n: (n, 2) == (1, 2), lambda n: n in [0]]
)
def test_a_question_about_the_size_raises(question, make, tmp_path):
    with pytest.raises(TypeError, match=r"whether it is|needs a number"):
        make(lambda x: x * question(x.shape[0]), tmp_path)


def test_a_question_with_one_answer_gets_it(tmp_path):
    run = static(lambda x: x * (x.shape[0] + 2 != 1) * (x.shape == (x * x).shape), tmp_path)
    assert run(np.ones((1, 2))).tolist() == [[1, 1]]


def test_new_feeds_need_no_new_plan_and_keep_their_bits(monkeypatch, rng):
    net, program = gd.nn.MLP([2, 8, 1]), gd.static.Program()
    with gd.static.program_guard(program):
        inside, edge = (gd.static.data(name, [None, 2]) for name in ("inside", "edge"))
        x = gd.variable(gd.concat([inside, edge]))
        u, n = net(x), inside.shape[0]
        (du,) = gd.static.gradients(u, x)
        loss = gd.mean(du[:n, 0] ** 2) + gd.mean(u[n:] ** 2)
        fetches = [loss, *gd.static.gradients(loss, net.parameters())]
    executor = gd.static.Executor()
    feeds = [
        {"inside": rng.normal(size=(n, 2)), "edge": rng.normal(size=(m, 2))}
        for n, m in [(300, 70), (311, 75), (322, 71)]
    ]
    expected = gd.static.Executor().run(program, feeds[2], fetches)
    for feed in feeds[:2]:
        executor.run(program, feed, fetches)
    monkeypatch.setattr(plans, "lower", lambda *_: pytest.fail("It planned again."))
    for got, value in zip(executor.run(program, feeds[2], fetches), expected, strict=True):
        np.testing.assert_array_equal(got, value)
