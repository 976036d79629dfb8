"""Tracing beside debuggers, profilers, coverage and other threads, on each version of Python."""

import bdb
import dis
import functools
import importlib
import io
import pdb
import pstats
import sys
import threading
import types
from types import SimpleNamespace

import numpy as np
import pytest

import gradatim as gd
from gradatim.guards import stack

jit = functools.partial(gd.jit, backend="numpy")
pytestmark = pytest.mark.filterwarnings("ignore:.*profile module is deprecated")


def scaled(settings, x):
    gain = settings.gain
    return gain * x


def exercise():
    settings, traces = SimpleNamespace(gain=2.0), []
    compiled = jit(lambda x: traces.append(1) or scaled(settings, x))
    return [compiled(1.0).item() for settings.gain in (2.0, 2.0, 3.0)], len(traces)


@pytest.mark.parametrize("module", ["cProfile", "profile"])
def test_under_a_profiler(module):
    profiler = importlib.import_module(module).Profile()
    assert profiler.runcall(exercise) == ([2, 2, 3], 2)
    calls = {name: entry[0] for (_, _, name), entry in pstats.Stats(profiler).stats.items()}
    assert calls["scaled"] == 2


def test_under_coverage():
    measure = pytest.importorskip("coverage").Coverage(data_file=None, include=[__file__])
    with measure.collect():
        found = exercise()
    assert found == ([2, 2, 3], 2)
    first = scaled.__code__.co_firstlineno
    assert {first + 1, first + 2} <= set(measure.get_data().lines(__file__))


def debugger(*commands, **options):
    script = io.StringIO("\n".join(commands) + "\n")
    return pdb.Pdb(stdin=script, stdout=io.StringIO(), nosigint=True, readrc=False, **options)


def test_a_breakpoint_inside_is_hit():
    line = scaled.__code__.co_firstlineno + 2
    tool = debugger(f"break {__file__}:{line}", *["continue", "p 100 * gain"] * 2, "continue")
    try:
        assert tool.runcall(exercise) == ([2, 2, 3], 2)
    finally:
        tool.clear_all_breaks()
    assert "200.0" in tool.stdout.getvalue() and "300.0" in tool.stdout.getvalue()


def test_a_debugger_that_starts_inside(capsys):
    settings, tracer = SimpleNamespace(gain=2.0), sys.gettrace()

    tool = debugger(*["next", "continue"] * 2)

    @jit
    def function(x):
        tool.set_trace()
        return scaled(settings, x)

    try:
        found = [function(1.0).item() for settings.gain in (2.0, 3.0)]
    finally:
        sys.settrace(tracer)
    assert (found, capsys.readouterr().out) == ([2, 3], "")


def scaled_late(settings, x):
    y = x + 0
    z = y + 0
    return z * settings.gain


@pytest.mark.parametrize("commands", [["continue"], ["next", "continue"], ["clear 1", "continue"]])
@pytest.mark.parametrize("backend", ["settrace", "monitoring"])
def test_what_is_read_after_a_debugger_has_stopped_is_not_stale(backend, commands):
    if backend == "monitoring" and sys.version_info < (3, 14):
        pytest.skip("pdb has that backend from Python 3.14")
    bdb.Breakpoint.clearBreakpoints()
    settings, line = SimpleNamespace(gain=2.0), scaled_late.__code__.co_firstlineno + 1
    options = {"backend": backend} if backend == "monitoring" else {}
    tool = debugger(f"break {__file__}:{line}", "continue", *commands, "continue", **options)
    compiled = jit(functools.partial(scaled_late, settings))
    try:
        assert tool.runcall(lambda: compiled(1.0)).item() == 2
    finally:
        tool.clear_all_breaks()
    settings.gain = 3.0
    assert compiled(1.0).item() == 3


def test_at_a_debuggers_prompt():
    tool = debugger("p exercise()[0]", "continue")
    tool.runcall(scaled, SimpleNamespace(gain=1), 1)
    assert "[2.0, 2.0, 3.0]" in tool.stdout.getvalue()


def test_what_another_thread_does_meanwhile_is_not_taken_for_the_functions_own():
    settings, asked, done = SimpleNamespace(gain=2.0), threading.Event(), threading.Event()

    class Pause:
        """Printing it lets the other thread run, unseen by the function."""

        def __str__(self):
            asked.set()
            done.wait()
            return ""

    def meddle():
        asked.wait()
        settings.gain = 3.0
        np.random.random()
        scaled(SimpleNamespace(gain=0), 1)
        done.set()

    def function(x):
        y = scaled(settings, x)
        print(Pause(), end="")
        return y

    thread, compiled = threading.Thread(target=meddle), jit(function, strict=True)
    thread.start()
    assert [compiled(1.0).item() for _ in range(3)] == [2, 3, 3]
    thread.join()
    settings.gain = 2.0
    assert (compiled(1.0).item(), settings.gain) == (2, 2)


# The instructions that read nothing from outside, and only move references or build new objects.
MOVES = (
    *("LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_CLOSURE", "LOAD_SMALL_INT"),
    *("LOAD_ASSERTION_ERROR", "LOAD_BUILD_CLASS", "LOAD_COMMON_CONSTANT", "LOAD_LOCALS"),
    *("SETUP_ANNOTATIONS", "IMPORT_NAME", "IMPORT_STAR", "PRINT_EXPR"),
    *("BUILD_", "MAKE_", "SET_FUNCTION_ATTRIBUTE", "LIST_APPEND", "LIST_TO_TUPLE", "MAP_ADD"),
    *("SET_ADD", "COPY", "SWAP", "PUSH_", "POP_TOP", "POP_EXCEPT", "POP_ITER", "KW_NAMES", "END_"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "NOP", "NOT_TAKEN", "RESUME", "CACHE", "EXTENDED_ARG"),
    *("RAISE_VARARGS", "RERAISE", "CHECK_E", "PREP_RERAISE_STAR", "WITH_EXCEPT_START", "SEND"),
    *("CLEANUP_THROW", "RETURN_GENERATOR", "ASYNC_GEN_WRAP", "GET_ANEXT", "MATCH_MAPPING"),
    *("MATCH_SEQUENCE", "CALL_INTRINSIC_", "EXIT_INIT_CHECK", "INTERPRETER_EXIT", "RESERVED"),
    *("INSTRUMENTED_", "ENTER_EXECUTOR", "TRACE_RECORD", "PRECALL"),
)


def test_every_instruction_of_this_python_is_accounted_for():
    names = {name for name, code in dis.opmap.items() if code < 256} - stack.LOOKS.keys()
    assert [x for x in names if not x.startswith(MOVES) and not x.endswith("_NONE")] == []


@pytest.mark.parametrize("name", ["asyncio.base_events", "contextlib", "dataclasses", "traceback"])
def test_stack_depths_agree_with_the_compilers(name):
    __import__(name)
    module = sys.modules[name]
    pending = [module.__loader__.get_code(name)]
    for code in pending:
        pending += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        instructions = list(dis.get_instructions(code))
        depths = stack.stack_depths(code, instructions)
        assert min(depths.values()) >= 0 and max(depths.values()) <= code.co_stacksize
        returns = [i.offset for i in instructions if i.opname == "RETURN_VALUE"]
        assert {depths.get(offset, 1) for offset in returns} <= {1}
