import pickle

import numpy as np
import pytest

import gradatim as gd

START, CURVATURE = np.array([1.0, -2.0, 0.5]), np.array([1.0, 30.0, 0.1])


def adam_path(rates, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
    """Algorithm 1 of Kingma and Ba, on the quadratic."""
    x, m, v, largest = START, 0, 0, 0
    for t, rate in enumerate(rates, 1):
        g = CURVATURE * x + weight_decay * x
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        largest = np.maximum(largest, v) if amsgrad else v
        x = x - rate * m / (1 - betas[0] ** t) / (np.sqrt(largest / (1 - betas[1] ** t)) + eps)
    return x


def sgd_path(rates, momentum=0.0, dampening=0.0, nesterov=False):
    x, velocity = START, None
    for rate in rates:
        g = CURVATURE * x
        velocity = g if velocity is None else momentum * velocity + (1 - dampening) * g
        x = x - rate * (g + momentum * velocity if nesterov else velocity)
    return x


@pytest.mark.parametrize("by_backward", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "path", "options"),
    [
        (gd.optim.Adam, adam_path, {}),
        (gd.optim.Adam, adam_path, {"betas": (0.5, 0.6), "weight_decay": 0.1, "amsgrad": True}),
        (gd.optim.SGD, sgd_path, {"momentum": 0.8, "dampening": 0.1}),
        (gd.optim.SGD, sgd_path, {"momentum": 0.8, "nesterov": True}),
    ],
)
def test_follows_the_published_algorithm(optimizer, path, options, by_backward, mode):
    x, unused = gd.nn.Parameter(START), gd.nn.Parameter(1.0)
    optimizer = optimizer([x, unused], **options)

    @mode
    def step():
        loss = gd.sum(0.5 * CURVATURE * x * x)
        if by_backward:
            optimizer.clear_grad()
            loss.backward()
            optimizer.step()
        else:
            optimizer.minimize(loss)

    rates = 0.03 * 0.9 ** np.arange(20)
    for optimizer.lr in rates:
        step()
    np.testing.assert_allclose(x.numpy(), path(rates, **options), rtol=1e-12)
    assert unused.item() == 1 and (x.grad is not None) == by_backward


def test_float32_parameters_stay_float32(mode):
    x = gd.nn.Parameter(START, "float32")
    optimizer = gd.optim.Adam([x], lr=0.1)
    mode(lambda: optimizer.minimize(gd.sum(x * x)))()
    assert x.dtype == "float32"
    np.testing.assert_allclose(x.numpy(), START - 0.1 * np.sign(START), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: gd.optim.Adam([]), ValueError, "no parameters"),
        (lambda x: gd.optim.Adam([START]), TypeError, r"params\[0\]"),
        (lambda x: gd.optim.Adam([2 * x]), ValueError, "leaves"),
        (lambda x: gd.optim.Adam([x], lr=-1), ValueError, "lr"),
        (lambda x: gd.optim.Adam([x], betas=(1, 0.5)), ValueError, "betas"),
        (lambda x: gd.optim.Adam([x]).minimize(gd.sum(x.detach())), ValueError, "depends on none"),
        (lambda x: gd.optim.Adam([{"params": [x], "momentum": 1}]), ValueError, "momentum"),
        (lambda x: gd.optim.Adam([{"params": [x]}, {"params": x}]), ValueError, "two groups"),
        (lambda x: gd.optim.Adam([{"lr": 1}]), TypeError, "'params'"),
        (lambda x: gd.optim.SGD([x], nesterov=True), ValueError, "nesterov"),
        (lambda x: gd.optim.SGD([x], lr="0.1"), TypeError, "lr must be a number"),
        (lambda x: gd.optim.SGD([x], clip_norm=-1), ValueError, "clip_norm"),
        (lambda x: gd.optim.SGD([x], schedule=0.9), TypeError, "schedule"),
        (lambda x: gd.optim.schedules.cosine(0), ValueError, "steps must be above 0"),
        (lambda x: gd.optim.clip_grad_norm_([x], np.nan), ValueError, "max_norm"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make(gd.nn.Parameter(START))


def test_rates_limits_and_a_loaded_state_need_no_new_trace_and_the_step_is_all_native():
    x, y, traces = gd.nn.Parameter([3.0]), gd.nn.Parameter([4.0]), []
    schedule = gd.optim.schedules.warmup(2, gd.optim.schedules.staircase(0.5, 1))
    groups = [{"params": [x]}, {"params": [y], "lr": 2}]
    optimizer = gd.optim.SGD(groups, lr=1, schedule=schedule, clip_norm=1, clip_value=100)
    first = optimizer.state_dict()

    @gd.jit
    def step():
        traces.append(None)
        optimizer.minimize(gd.sum(3 * x + 4 * y))

    def moves():
        before = np.array([x.item(), y.item()])
        step()
        return pytest.approx(before - [x.item(), y.item()], rel=1e-6)

    assert moves() == [0.3, 0.8]
    optimizer.clip_norm, optimizer.clip_value, optimizer.param_groups[1]["lr"] = 10, 3.5, 0.1
    assert optimizer.scheduled_lr == 1 and moves() == [3, 0.35]
    optimizer.load_state_dict(first)
    assert moves() == [0.3, 0.8]
    assert len(traces) == 1 and "NumPy" not in step.explain()
    optimizer.clip_norm, optimizer.param_groups[0]["maximize"] = None, True
    assert moves() == [-3, 8]
    with pytest.raises(ValueError, match=r"groups differ in lr.*param_groups"):
        optimizer.lr *= 0.5


def test_a_closure_runs_first_and_gradients_can_be_cleared_to_zeros():
    x = gd.nn.Parameter(2.0)
    optimizer = pickle.loads(
        pickle.dumps(gd.optim.SGD(x, 0.25, schedule=gd.optim.schedules.cosine(9)))
    )
    (x,) = optimizer.params
    assert optimizer.step(lambda: (x * x).backward() or "done") == "done" and x.item() == 1
    optimizer.zero_grad(set_to_none=False)
    assert x.grad.item() == 0 and optimizer.minimize(3 * x).item() == 3


def test_a_state_that_does_not_fit_changes_nothing():
    def stepped(*shapes, kind=gd.optim.Adam, **options):
        params = [gd.nn.Parameter(np.ones(shape)) for shape in shapes]
        optimizer = kind(params, **options)
        optimizer.minimize(sum(gd.sum(p**3) for p in params))
        return optimizer

    def plain(optimizer):
        return gd.tree.map(np.asarray, optimizer.state_dict())

    optimizer = gd.optim.Adam(stepped(2, 3).params, lr=0.5)
    before, fitting = plain(optimizer), stepped(2, 3).state_dict()
    for state, message in [
        (stepped(2, 4).state_dict(), r"state.1.mean has the shape \(4,\), not \(3,\)"),
        (stepped(2).state_dict(), "state.1 is missing"),
        (stepped(2, 3, amsgrad=True).state_dict(), "largest_square is unknown"),
        (stepped(2, 3, kind=gd.optim.AdamW).state_dict(), "saved by AdamW"),
        (fitting | {"param_groups": [fitting["param_groups"][0] | {"eps": -1}]}, "eps"),
        (fitting | {"steps": "one"}, "steps is str"),
        ({"weight": np.ones(2)}, r"keys \['weight'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        np.testing.assert_equal(plain(optimizer), before)


def test_dampening_may_be_negative():
    x = gd.nn.Parameter(0.0)
    optimizer = gd.optim.SGD([x], lr=1, momentum=0.5, dampening=-1)
    for _ in range(2):
        optimizer.minimize(1 * x)
    assert x.item() == -1 - (0.5 + 2)


@pytest.mark.parametrize("kind", [gd.optim.Adam, gd.optim.LBFGS])
def test_parameters_may_come_with_their_names(kind):
    layer = gd.nn.Linear(2, 1)
    for named in (layer.named_parameters(), dict(layer.named_parameters())):
        assert list(map(id, kind(named).params)) == list(map(id, layer.parameters()))


@pytest.mark.parametrize("mode", [gd.jit, lambda f: f], ids=["compiled", "eager"])
def test_a_loop_takes_many_steps_in_one_call(mode):
    points = np.linspace(0, 1, 40)[:, None]

    def trained(run):
        gd.random.seed(3)
        net = gd.nn.MLP([1, 8, 1])
        adam = gd.optim.Adam(net.parameters(), lr=0.01, schedule=lambda step: 0.9**step)

        def step(*_):
            x = gd.variable(points)
            return adam.minimize(gd.mean((gd.calculus.laplacian(net(x), x) - 1) ** 2))

        return [run(step), *[w.detach() for w in net.parameters()], adam.state_dict()["steps"]]

    def in_loops(step):
        three = mode(lambda: gd.func.fori_loop(0, 3, step, 0.0))
        return [three(), three()][-1]

    expected = trained(lambda step: [step() for _ in range(6)][-1])
    for found, wanted in zip(trained(in_loops), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-9)


def test_a_loop_that_updates_a_parameter_gives_no_gradient_for_it():
    w = gd.nn.Parameter([1.0])
    sgd = gd.optim.SGD([w], lr=0.1)

    def step(_, total):
        sgd.minimize(gd.sum(w * w))
        return total + gd.sum(w)

    with pytest.raises(RuntimeError, match="Detach that value"):
        gd.func.fori_loop(0, 3, step, 0.0)
    assert w.tolist() == [1]


@pytest.mark.parametrize(("dtype", "scale"), [("float64", 1e200), ("float32", 1e30)])
def test_clipping_keeps_the_direction_of_a_gradient_whose_squares_overflow(dtype, scale):
    x = gd.nn.Parameter(np.zeros(2, dtype))
    x.grad = gd.to_tensor(np.array([3 * scale, 4 * scale], dtype))
    tolerance = 4 * float(np.finfo(dtype).eps)
    assert gd.optim.clip_grad_norm_([x], 1.0).item() == pytest.approx(5 * scale, rel=tolerance)
    np.testing.assert_allclose(x.grad.numpy(), [0.6, 0.8], rtol=tolerance)
