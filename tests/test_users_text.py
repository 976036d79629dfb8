"""Names of the user's reach generated code and exported graphs as text, or not at all."""

import builtins
import html
import re

import numpy as np
import onnx
import onnxruntime

import gradatim as gd
from gradatim.compiler.run import machine

NAME = 'zebra"]; n0 -> n0; \\N\\" \n\r\0{é} &lt; \'); @main %0 #'
X = np.array([0.25, 0.5])


def named(function):
    function.__name__ = function.__qualname__ = NAME
    function.__code__ = function.__code__.replace(co_name=NAME, co_filename=NAME.replace("\0", ""))
    return function


def program_of_names():
    program, operator = gd.static.Program(), gd.operator(named(lambda x: gd.cos(x) * x))
    with gd.static.program_guard(program):
        x = gd.static.data(NAME, [None], "float64")
        x.stop_gradient = False
        (slope,) = named(lambda: gd.static.gradients([operator(x)], [x]))()
    return program, slope


def test_no_name_reaches_python_or_llvm(monkeypatch):
    python, llvm = [], []
    run, load = builtins.exec, machine.load

    def noting_exec(source, *scopes):
        python.append(str(source))
        run(source, *scopes)

    def noting_load(kernels, *rest):
        kernels = list(kernels)
        llvm.extend(repr(machine.Source.of(kernel)) for kernel in kernels)
        return load(kernels, *rest)

    monkeypatch.setattr("gradatim.backends.numpy.exec", noting_exec, raising=False)
    monkeypatch.setattr(machine, "load", noting_load)
    program, slope = program_of_names()
    operator = gd.operator(named(lambda x: gd.cos(x) * x))
    function = named(lambda **xs: gd.func.grad(lambda x: gd.sum(operator(x)))(xs[NAME]))
    results = [function(**{NAME: X}).numpy()]
    for backend in ("native", "numpy"):
        results += gd.static.Executor(backend).run(program, {NAME: X}, [slope])
        results.append(gd.jit(function, backend=backend)(**{NAME: X}).numpy())
    np.testing.assert_allclose(results, [np.cos(X) - X * np.sin(X)] * 5)
    assert any("def run" in text for text in python)
    assert any("fmul" in text for text in llvm)
    assert not any("zebra" in text for text in python + llvm)


def test_a_name_stays_inside_its_label_in_dot():
    first, *lines, last = program_of_names()[0].to_dot().split("\n")
    assert (first, last) == ("digraph program {", "}")
    labels = []
    for line in lines:
        node = re.fullmatch(r'  n\d+ \[label="((?:[^"\\]|\\["\\])*)", shape=\w+\];', line)
        assert node or re.fullmatch(r"  n\d+ -> n\d+;", line), line
        labels += [html.unescape(re.sub(r"\\(.)", r"\1", node[1]))] if node else []
    shown = NAME.replace("\n", "\\n").replace("\r", "\\r").replace("\0", "\\x00")
    assert labels[0].startswith(shown + ": float64")


def test_names_leave_an_onnx_graph_as_it_is(tmp_path):
    def exported(key):
        path = tmp_path / "model.onnx"
        gd.export.to_onnx(named(lambda xs: {key: gd.sin(xs[key])}), [{key: X}], path)
        return onnx.load(path)

    plain = [node.op_type for node in exported("x").graph.node]
    for key in (NAME, "v0", ""):
        model = exported(key)
        onnx.checker.check_model(model, full_check=True)
        assert [node.op_type for node in model.graph.node] == plain
        session = onnxruntime.InferenceSession(model.SerializeToString())
        (result,) = session.run(None, {session.get_inputs()[0].name: X})
        np.testing.assert_allclose(result, np.sin(X))
