"""`accelerate`, its report, and `python -m gradatim.torch`."""

import gc
import subprocess
import sys
import threading

import pytest
import torch
from pytorch_programs import compare, grad, grads, loss_of, network, points, residual

from gradatim.torch import accelerate, programs, sources
from gradatim.torch.graph import Node


@pytest.fixture
def compilations(monkeypatch):
    made, compiler_for = [], programs.compiler_for
    programs._family.cache_clear()
    programs._found.cache_clear()
    monkeypatch.setattr(
        programs, "compiler_for", lambda *a, **k: made.append(a) or compiler_for(*a, **k)
    )
    return made


def unsupported(net):
    return torch.cummax(net(points()), 0).values.sum()


def test_the_report_says_what_ran_where_and_why():
    net = network()
    with accelerate() as run:
        for _ in range(2):
            loss_of(net).backward()
        unsupported(net).backward()
    report, line = run.report(), unsupported.__code__.co_firstlineno + 1
    assert (run.compiled, run.fallbacks) == (2, 1)
    assert "backward (2 times)" in report and "Taylor mode, order 2" in report
    assert f"test_block.py:{line}: torch.cummax is not supported" in report


def test_strict_raises_with_the_reason_but_lets_work_without_a_gradient_pass():
    net = network()
    with accelerate(strict=True):
        torch.cummax(net(points()).detach(), 0)
        with pytest.raises(RuntimeError, match=r"test_block.py:\d+: .*cummax is not supported"):
            unsupported(net)
        with pytest.raises(RuntimeError, match="cummax is not supported"):
            torch.cummax(points(), 0)


def state_of_pytorch():
    owners = torch.Tensor, torch.nn.Parameter, torch.optim.Optimizer, torch.jit.ScriptFunction
    owners += torch.autograd.function._SingleLevelFunction, sys.modules["torch.optim.adam"]
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    return (
        [dict(vars(owner)) for owner in owners],
        dict(hooks),
        torch._C._len_torch_function_stack(),
    )


def test_afterwards_pytorch_is_as_it_was_and_the_tensors_work():
    net, x, before = network(), points(), state_of_pytorch()
    with pytest.raises(ZeroDivisionError), accelerate():
        loss = loss_of(net, x)
        1 / 0  # noqa: B018
    assert state_of_pytorch() == before
    assert type(loss) is torch.Tensor
    assert torch.equal(grad(loss, x), grad(loss_of(net, x), x))


def test_a_decorated_step_is_compiled_once(compilations):
    net = network()

    @accelerate(strict=True)
    def step():
        with accelerate(strict=True):
            loss = loss_of(net)
        loss.backward()
        return loss

    assert all(type(step()) is torch.Tensor for _ in range(3))
    assert len(compilations) == 1


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_another_backend(backend):
    def program():
        loss = loss_of(net := network())
        loss.backward()
        yield loss, grads(net)

    assert f"{backend}" in compare(program, backend=backend, strict=True).report().lower()


def test_bad_arguments():
    with pytest.raises(ValueError, match="backend must be"):
        accelerate("cuda")
    with pytest.raises(ValueError, match=r"write @accelerate\(\)"):
        accelerate(lambda: None)


def test_numbers_that_change_compile_nothing_new(compilations):
    def program():
        net = network()
        for step in range(1, 6):
            loss = loss_of(net, viscosity=0.1 * step) / step
            (loss ** (1.01 + step / 10)).clamp(max=step + 0.5).backward()
            yield grads(net)

    assert compare(program, strict=True).compiled == 5
    assert len(compilations) == 1


def rows_and_slices(net, n, m):
    x = torch.cat([points(n), points(m)])
    r = residual(net, x)
    target = torch.rand(n + m, 1, dtype=torch.float64)
    return (r[m:] ** 2).mean() + ((net(x) - target)[:m].view(m) ** 2).sum() / m + r[-m:].sum()


def masks(net, n, m):
    x = points(n)
    return residual(net, x)[torch.arange(n) % 3 > 0].square().mean()


def edges(net, n, m):
    x, (i, j) = points(n), torch.randint(n, (2, 4 * m))
    sums = x.new_zeros(n, 1).index_add_(0, i, net(x[i] - x[j]))
    return grad(sums.square().sum(), x).reshape(2 * n).square().mean()


@pytest.mark.parametrize("loss", [rows_and_slices, masks, edges])
def test_sizes_that_change_compile_nothing_new(loss, compilations):
    def program():
        net = network()
        for n, m in [(30, 11), (41, 13), (37, 17), (60, 9), (52, 21), (90, 14), (6, 6), (9, 1)]:
            counts.append(len(compilations))
            (value := loss(net, n, m)).backward()
            yield value, grads(net)

    counts = []
    assert compare(program, strict=True).compiled == 8
    assert counts[-2] == 2


def test_loops_without_a_backward_pass_compile_once(compilations):
    def program():
        net, x, velocity = network(), points(), 0
        yield torch.cat([residual(net, points()).detach() for _ in range(30)]).mean()
        for _ in range(10):
            velocity = velocity - grad(net(x), x).detach()
            x = (x + 0.1 * velocity).detach().requires_grad_()
        yield x

    compare(program, strict=True)
    assert len(compilations) <= 3


def test_a_program_that_keeps_changing_stops_compiling(compilations):
    w = torch.ones(2, requires_grad=True)
    with accelerate("numpy") as run:
        for length in range(40):
            sum([w.sum()] * length, w[0]).backward()
    assert len(compilations) == run.compiled < 20
    assert w.grad[1] == sum(range(40))


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_recording_pauses_where_it_keeps_failing_and_resumes_elsewhere(with_optimizer):
    net, lazy = network(), []
    with accelerate() as run:
        for _ in range(40):
            if with_optimizer:
                torch.optim.SGD(net.parameters()).step()
            lazy.append(type(net(points())) is not torch.Tensor)
            unsupported(net).backward()
        for _ in range(5):
            loss_of(net).backward()
    assert sum(lazy) < 10
    assert run.compiled >= 4 and run.compiled + run.fallbacks == 45


def test_results_that_are_kept_let_go_of_their_graphs():
    net, kept, total, counts = network(), [], 0, []
    with accelerate(strict=True):
        for step in range(20):
            u = net(points())
            loss = u.square().mean()
            kept += loss, u.detach()
            total = total + loss
            loss.backward()
            if step in (9, 19):
                counts.append(sum(type(x) is Node for x in gc.get_objects()))
    assert counts[0] == counts[1]
    assert not sources.StepStart.inputs


def test_an_unknown_version_or_a_second_thread_runs_on_pytorch(monkeypatch):
    def attempt():
        with pytest.warns(UserWarning, match="runs on PyTorch"), accelerate() as run:
            seen.append((type(points() * 2), run.report()))

    seen = []
    with accelerate():
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    attempt()
    assert [kind for kind, _ in seen] == [torch.Tensor] * 2
    assert "another thread" in seen[0][1] and "PyTorch 3.0.0" in seen[1][1]


def test_the_command_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "beside.py").write_text("POWER = 3")
    (tmp_path / "train.py").write_text(
        "import sys, torch, beside\n"
        "w = torch.tensor(2.0, requires_grad=True)\n"
        "(w**beside.POWER).backward()\n"
        "print(__name__, w.grad.item(), *sys.argv[1:])\n"
        "sys.exit(7)"
    )
    command = [sys.executable, "-m", "gradatim.torch", "--report", tmp_path / "train.py"]
    done = subprocess.run([*command, "--report", "--", "-h"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "__main__ 12.0 --report -- -h\n")
    assert "train.py:3: backward" in done.stderr


def test_a_path_between_two_results_of_a_freed_graph_is_never_dropped_silently():
    w = torch.tensor(3.0, requires_grad=True)
    with accelerate("numpy"):
        term = w * w
        loss = term * term
        loss.backward()
        for _ in range(2):
            (w * w).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            torch.autograd.grad(loss + 2 * term, term)
        assert torch.autograd.grad(2 * term, term)[0].item() == 2
