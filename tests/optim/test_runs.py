"""What a callback may do, and which functions `run` takes."""

import functools

import numpy as np
import pytest

import gradatim as gd
from gradatim.tracing import jit as jit_module


@pytest.fixture(params=["LBFGS", "SSBroyden"])
def method(request):
    return getattr(gd.optim, request.param)


def valley(x, weight=1.0):
    """Its minimum is at (1, 1) for any weight."""
    return weight * (10 * (x[1] - x[0] ** 2)) ** 2 + (1 - x[0]) ** 2


def test_a_callback_that_clips_acts_as_it_would_between_runs(method):
    @gd.no_grad
    def clip(x):
        x.copy_(gd.clip(x, -2, 0.5))

    x, y = gd.nn.Parameter([-1.2, 0.4]), gd.nn.Parameter([-1.2, 0.4])
    result = method([x]).run(valley, x, max_iter=25, callback=lambda _: clip(x))
    optimizer = method([y])
    for _ in range(25):
        optimizer.run(valley, y, max_iter=1)
        clip(y)
    assert x.tolist() == y.tolist() and x[0].item() == 0.5
    assert result.loss == pytest.approx(valley(x).item(), rel=1e-12)


@pytest.mark.parametrize("holder", [lambda x: [x], np.atleast_1d, lambda x: gd.to_tensor([x])])
@pytest.mark.parametrize("weight", [0.01, 100.0])
def test_a_callback_may_change_a_weight(method, holder, weight):
    x, weights = gd.nn.Parameter([3.0, 0.5]), holder(1.0)

    def loss():
        return gd.sum((x - 1) ** 4 + (x - 1) ** 2) + weights[0] * gd.sum(x**2)

    def reweigh(progress):
        if progress.iterations == 2:
            weights[0] = weight

    result = method([x]).run(loss, callback=reweigh)
    roots = 1 + np.roots([4, 0, 2 + 2 * weight, 2 * weight])
    np.testing.assert_allclose(x.numpy(), roots[np.abs(roots.imag).argmin()].real, atol=1e-7)
    assert result.loss == pytest.approx(loss().item(), rel=1e-12)


def test_a_callback_that_only_looks_costs_no_evaluation(method):
    x, y = gd.nn.Parameter([-1.2, 1.0]), gd.nn.Parameter([-1.2, 1.0])
    plain = method([x]).run(valley, x, max_iter=15)
    assert method([y]).run(valley, y, max_iter=15, callback=lambda _: valley(y)) == plain


def test_a_callback_may_freeze_a_parameter_and_stop_the_run(method):
    a, b, seen = gd.nn.Parameter(-1.2), gd.nn.Parameter(1.0), []

    def freeze(progress):
        a.stop_gradient = True
        seen.append(a.item())
        if progress.iterations == 2:
            raise StopIteration

    result = method([a, b]).run(lambda: valley([a, b]), callback=freeze)
    assert seen == [a.item()] * 2 and "StopIteration" in result.message


def test_a_loss_that_only_runs_eagerly_is_minimised(method):
    x, losses = gd.nn.Parameter([-1.2, 1.0]), []

    def loss():
        value = valley(x) if x[0] < 2 else valley(x) + (x[0] - 2) ** 3
        losses.append(value.item())
        return value

    result = method([x]).run(loss)
    np.testing.assert_allclose(x.numpy(), 1, atol=1e-9)
    assert "uncompiled" in result.message and "a branch" in result.message
    with pytest.raises(TypeError, match="a branch"):
        method([x]).run(gd.jit(loss))


@pytest.mark.parametrize("spelling", ["direct", "method", "partial", "lambda"])
def test_the_backend_of_a_compiled_loss_is_used(method, monkeypatch, spelling):
    used, original = set(), jit_module.compiler_for

    def compiler_for(backend, *options):
        compile = original(backend, *options)
        return lambda graph: used.add(backend) or compile(graph)

    monkeypatch.setattr(jit_module, "compiler_for", compiler_for)

    class Study:
        @gd.jit(backend="numpy", static_argnums=2)
        def loss(self, x, weight):
            return valley(x, weight if weight > 0 else 1)

    x = gd.nn.Parameter([-1.2, 1.0])
    loss, *args = {
        "direct": (Study.loss, None, x, 2.0),
        "method": (Study().loss, x, 2.0),
        "partial": (functools.partial(Study.loss, None, x), 2.0),
        "lambda": (lambda: Study().loss(x, 2.0),),
    }[spelling]
    result = method([x]).run(loss, *args)
    assert used == {"numpy"} and result.loss < 1e-20 and "uncompiled" not in result.message


def test_a_loss_on_another_engine_stays_there_through_callbacks(method):
    pytest.importorskip("torch")
    x, y = gd.nn.Parameter([-1.2, 1.0]), gd.nn.Parameter([-1.2, 1.0])
    loss = gd.jit(valley, backend="torch")
    plain = method([x]).run(loss, x, max_iter=15)
    assert method([y]).run(loss, y, max_iter=15, callback=lambda _: None) == plain
    assert method([x]).run(loss, x).loss < 1e-20


@pytest.mark.parametrize(
    ("noise", "cause"),
    [(lambda: gd.random.normal(0, 1, 3), "draws random"), (lambda: np.random.randn(3), "changes")],
)
@pytest.mark.filterwarnings("ignore:.*runs on every call")
def test_a_loss_that_differs_on_each_call_is_refused(method, noise, cause):
    x = gd.nn.Parameter([1.0])
    with pytest.raises(ValueError, match=cause):
        method([x]).run(lambda: gd.sum((x - noise()) ** 2))
    assert x.item() == 1


def test_a_loss_that_changes_itself_later_is_not_blamed_on_rounding(method):
    x, calls = gd.nn.Parameter([-1.2, 1.0]), gd.zeros(())

    def loss():
        calls.copy_(calls + 1)
        return valley(x) + gd.where(calls > 12, 100, 0)

    assert "loss changed" in method([x]).run(loss).message


@pytest.mark.parametrize("name", ["LBFGS", "SSBroyden", "LevenbergMarquardt"])
def test_the_extra_value_belongs_to_the_parameters_of_the_result(name):
    x, seen = gd.nn.Parameter([-1.2, 1.0]), []

    def function():
        residuals = gd.stack([10 * (x[1] - x[0] ** 2), 1 - x[0], 0.1 * x[1]])
        loss = gd.sum(residuals**2)
        return residuals if name == "LevenbergMarquardt" else loss, {"at": x, "loss": loss}

    def check(result):
        seen.append(result)
        assert result.aux["at"].tolist() == x.tolist() and not result.aux["at"].requires_grad
        assert result.aux["loss"].item() == pytest.approx(result.loss, rel=1e-14)

    optimizer = getattr(gd.optim, name)([x])
    check(optimizer.run(function, callback=check, has_aux=True))
    assert seen[-1].message.startswith("Rounding") and seen[0].aux["at"].tolist() != x.tolist()
    with pytest.raises(TypeError, match="must return a pair"):
        optimizer.run(lambda: gd.sum(x**2), has_aux=True)
