"""Programs mean what they mean on PyTorch: values, gradients, errors and random numbers."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
from pytorch_programs import compare, grad, grads, loss_of, network, points, residual
from torch.utils.checkpoint import checkpoint

CASES = {}


def case(compiles=False, raises=False):
    """With `compiles`, nothing in the program may fall back."""
    return lambda program: CASES.setdefault(program.__name__, (program, compiles, raises))


def vector(*values):
    return torch.tensor(values or (0.5, -1.0, 2.0), dtype=torch.float64, requires_grad=True)


def training(net, steps=3, loss=loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(net)
        value.backward()
        optimizer.step()
        yield value, grads(net), list(net.parameters())


@case(compiles=True)
def reads_before_between_and_after():
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(3):
        x = points()
        r = residual(net, x)
        loss = (r**2).mean()
        yield loss.item(), f"{loss:.4f}", repr(loss), bool(loss > 0), r.argmax()
        loss.backward()
        yield r.detach().numpy(), x.grad, grads(net)
        late = (r * 2).sum()
        optimizer.step()
        yield late, r, r.shape, r.requires_grad, r.is_leaf, str(r), net(x).tolist()


@case(compiles=True)
def gradients_add_up():
    net, x = network(), points()
    for _ in range(3):
        loss_of(net, x).backward()
        yield grads(net), x.grad
    loss = loss_of(net, x)
    loss.backward(retain_graph=True)
    torch.autograd.backward([loss, 2 * loss], inputs=[x])
    yield grads(net), x.grad


@case(compiles=True)
def what_is_not_reached_has_no_gradient():
    net, x, w = network(), points(), vector()
    (grad(net(x), x) ** 2).sum().backward()
    yield grads(net)
    slope = grad(x * w[0], x)
    yield grad(slope, x, allow_unused=True), grad(x * 2, x).requires_grad
    yield torch.autograd.grad(slope.sum(), [x, w], materialize_grads=True)


@case(raises=True)
def an_unused_input():
    x = points()
    yield grad(grad(x * vector()[0], x), x)


@case(raises=True)
def a_second_backward():
    loss = loss_of(network())
    loss.backward()
    yield loss.item()
    loss.backward()


@case(raises=True)
def a_second_backward_through_a_shared_part():
    hidden = vector() * 2
    first, second = hidden.sum(), hidden.mean()
    first.backward()
    yield second.item()
    second.backward()


@case(raises=True)
def a_gradient_after_the_graph_is_freed():
    w = vector()
    loss = w.exp().sum()
    loss.backward()
    yield loss * 2
    yield torch.autograd.grad(loss, w, allow_unused=True)


@case(compiles=True)
def a_view_of_a_leaf_serves_every_step():
    net, leaf = network(), vector(0.1, 0.2, 0.3, 0.4)
    x = leaf.view(-1, 2)
    yield from training(net, loss=lambda net: loss_of(net, x))
    yield leaf.grad


@case(compiles=True)
def sums_over_steps():
    net, total, detached, kept = network(), 0, torch.zeros((), dtype=torch.float64), []
    for _ in range(4):
        loss = loss_of(net)
        total += loss
        detached = detached + loss.detach()
        kept.append(loss)
        loss.backward()
    yield total / 4, detached, torch.stack(kept).mean()


@case(compiles=True)
def weights_carried_between_steps():
    net, weights = network(), 1.0
    for _ in range(4):
        r = residual(net, points())
        with torch.no_grad():
            weights = 0.9 * weights + r.abs() / r.abs().max()
        ((weights * r) ** 2).mean().backward()
    yield weights, grads(net)


@case(compiles=True)
def writes_to_plain_tensors():
    net, x = network(), points()
    z, total = torch.zeros(9, 3, dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    z[:, :1] = net(x)
    z[:, 1:] = x
    sums = x.new_zeros(2, 3).index_add_(0, torch.arange(9) % 2, z)
    total += (grad(z**2, x) ** 2).sum()
    column = sums.sum(1).unsqueeze(1)
    column += x[0, 0]
    total += column.square().sum()
    total.backward()
    yield z, total, grads(net), x.grad


@case()
def writes_to_plain_tensors_that_share_memory():
    w = vector()
    z, array = torch.zeros(3, dtype=torch.float64), np.zeros(3)
    view, other = z[1:], torch.from_numpy(array)
    z += w * 2
    other += w * 3
    (view.sum() + other.sum()).backward()
    yield view, array, w.grad


@case()
def writes_through_views():
    w = vector()
    y = w * 2
    first, second = y[:2], y[1:]
    first *= 3
    yield y, second
    y += 1
    (second**2).sum().backward()
    yield first, w.grad


@case(raises=True)
def a_write_to_a_saved_result():
    y = vector().tanh()
    loss = y.sum()
    y += 1
    yield y
    loss.backward()


@case(raises=True)
def a_write_to_a_leaf():
    yield 0
    vector().mul_(2)


@case(raises=True)
def a_step_between_forward_and_backward():
    w = vector()
    loss = (w * w).sum()
    with torch.no_grad():
        w -= 1
    yield loss
    loss.backward()


@case(raises=True)
def a_write_through_a_detached_result():
    y = vector().exp()
    y.detach().mul_(2)
    yield y
    y.sum().backward()


@case()
def writes_that_autograd_does_not_see():
    array = np.array([1.0, 2.0, 3.0])
    w, c = vector(), torch.from_numpy(array)
    for write in (
        lambda: w.data.mul_(2),
        lambda: array.fill(5),
        lambda: w.detach().numpy().fill(3),
    ):
        view, first = w[1:], (w * w * c).sum()
        write()
        loss = first + (w * c).sum() + view.sum()
        yield first, view, grad(first, w)
        loss.backward()
        yield loss, w.grad


@case()
def writes_to_results_that_autograd_does_not_see():
    w = vector()
    for write in (lambda y: y.data.mul_(2), lambda y: y.detach().numpy().fill(0.5)):
        y = w.tanh()
        before = y.sum()
        write(y)
        (before + (y * w).sum()).backward()
        yield before, y, w.grad


@case()
def new_data_and_freezing():
    w, v = vector(), vector()
    loss = (w * w * v).sum()
    w.data = torch.ones(3, dtype=torch.float64)
    v.requires_grad_(False)
    loss.backward()
    yield loss, w.grad, v.grad


@case(compiles=True)
def a_buffer_that_is_refilled():
    net, array = network(), np.zeros((9, 2))
    x, results = torch.from_numpy(array), []
    for n in range(3):
        array[:] = n
        results.append(net(x))
    yield results


@case(compiles=True)
def hooks_on_leaves():
    net, seen = network(), []
    net[0].weight.register_hook(lambda gradient: 2 * gradient)
    net[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    net[1].register_forward_hook(lambda module, args, output: output + 1)
    x = points()
    loss = loss_of(net, x)
    x.register_hook(lambda gradient: seen.append(gradient))
    del x
    loss.backward()
    yield grads(net), sorted(seen, key=torch.numel)


@case()
def hooks_on_results():
    net, x, seen = network(), points(), []
    u = net(x)
    u.register_hook(lambda gradient: 3 * gradient)
    u.retain_grad()
    net[0].register_full_backward_hook(lambda module, _, outputs: seen.append(outputs))
    x.register_hook(lambda gradient: gradient + 1)
    (loss_of(net, x) + u.sum()).backward()
    yield grads(net), u.grad, x.grad, seen


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


doubled = Doubled.apply


@case()
def functions_of_the_users():
    net = network()
    yield from training(net, loss=lambda net: loss_of(lambda x: doubled(net(x)) ** 2))
    yield from training(net, loss=lambda net: loss_of(lambda x: net(Doubled.apply(x))))


@case()
def function_transforms():
    net, x = network(), points()
    shifted = x * 2
    slopes = torch.vmap(torch.func.grad(lambda p: net(p).sum()))(shifted)
    tangent = torch.func.jvp(net, (x + 1,), (torch.ones_like(x),))[1]
    (slopes.sum() + tangent.sum()).backward()
    yield grads(net), x.grad, torch.autograd.functional.hessian(lambda p: net(p).sum(), x[0] * 1)
    scale = net(x).sum()
    torch.func.jacrev(lambda p: p * p * scale)(x[0]).sum().backward()
    yield grads(net)


@case()
def autocast():
    net, x = network().float(), torch.rand(9, 2, requires_grad=True)
    hidden = x * 2
    with torch.autocast("cpu", torch.bfloat16):
        u = net(hidden)
    u.float().sum().backward()
    yield u, grads(net)


@case()
def checkpoints():
    net = network()
    for reentrant in (True, False):
        checkpoint(net, points().exp(), use_reentrant=reentrant).sum().backward()
        yield grads(net)


@case()
def torchscript():
    scripted = torch.jit.CompilationUnit("def f(x):\n return (x * x).sin() + x\n").f
    yield from training(network(), 4, lambda net: loss_of(lambda x: scripted(net(x))))


def swish(x):
    return x * torch.sigmoid(x)


@case(compiles=True)
def a_scripted_function():
    scripted = torch.jit.script(swish)
    yield from training(network(), loss=lambda net: loss_of(lambda x: scripted(net(x))))


class Labelled(torch.Tensor):
    def __getitem__(self, key):
        part = super().__getitem__(key)
        part.__dict__.update(self.__dict__)
        return part


@case(compiles=True)
def a_subclass_with_attributes():
    net, x = network(), points().detach().as_subclass(Labelled).requires_grad_()
    x.label = "points"
    for _ in range(3):
        u = net(x)
        u.label = "u"
        loss = loss_of(net, x) + u[:2].as_subclass(torch.Tensor).sum() + Labelled(u).mean()
        yield type(u), type(loss), type(u.argmax()), type(u.max(0)[0]), u[0].label, repr(u.data)
        loss.backward()
        yield u[1], loss.detach().numpy(), grads(net), x.grad, type(x.grad), vars(u)


@case()
def a_subclass_that_changes_functions():
    class Halving(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result / 2 if function is torch.sin else result

    w = vector()
    labelled = (w * 3).as_subclass(Labelled)
    (torch.sin((w * 2).as_subclass(Halving)).sum().as_subclass(torch.Tensor) + w[0]).backward()
    torch.cummax(labelled, 0)[0].sum().backward()
    yield w.grad, type(labelled)


@case()
def subclasses_and_new_tensors():
    w = vector().float().detach().requires_grad_()
    yield torch.as_tensor(w * 2), torch.Tensor([(w * 2).sum().detach()])
    yield torch.nn.Parameter(w * 2), torch.tensor([(w * 2).sum().detach(), 1.0])
    (Labelled(w * 2).sum() + (w * 3).as_subclass(Labelled).sum()).backward()
    yield w.grad


@case(compiles=True)
def dropout_and_noise():
    def noisy(net):
        r = residual(net, points())
        return ((r + torch.randn_like(r)) ** 2).mean()

    yield from training(network(torch.nn.Dropout(0.3)), loss=noisy)


@case()
def batch_norm():
    net = network(torch.nn.BatchNorm1d(6))
    yield from training(net)
    yield from training(net.eval())
    yield net.state_dict()


@case(compiles=True)
def lbfgs():
    net, x = network(), points()
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = loss_of(net, x)
        loss.backward()
        return loss

    for _ in range(2):
        yield optimizer.step(closure), list(net.parameters())


@case(compiles=True)
def optimisers_schedules_and_clipping():
    for name, options in [
        ("Adam", {"weight_decay": 0.1}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {"betas": (0.5, 0.6)}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {}),
    ]:
        net = network()
        optimizer = getattr(torch.optim, name)(net.parameters(), lr=0.01, **options)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for step in range(4):
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            loss = loss_of(net)
            loss.backward()
            yield torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            if step == 1:
                net[0].bias.grad = None
            optimizer.step()
            schedule.step(loss.detach())
        yield list(net.parameters()), optimizer.state_dict()


@case(compiles=True)
def saving_copying_and_resuming():
    net, file = network(), io.BytesIO()
    optimizer = torch.optim.Adam(net.parameters())
    *_, (loss, *_) = training(net, optimizer=optimizer)
    torch.save([net.state_dict(), optimizer.state_dict(), loss, net(points()).detach()], file)
    twin = copy.deepcopy(net)
    yield from training(net, optimizer=optimizer)
    yield (saved := torch.load(io.BytesIO(file.getvalue())))
    net.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    yield from training(net, optimizer=optimizer)
    yield from training(twin)


@case(raises=True)
def copying_a_result():
    yield 0
    copy.deepcopy(vector() * 2)


@case(compiles=True)
def an_exception_in_the_middle_of_a_step():
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: (loss_of(net), 1 / 0))
    with pytest.raises(RuntimeError, match="must match"):
        net(points()).T + points()
    yield from training(net, optimizer=optimizer)


@case(raises=True)
def an_index_out_of_range():
    y = points() * 2
    yield y[torch.tensor([-9, 8])]
    y[torch.tensor([9])]


@case(raises=True)
def numpy_of_what_needs_a_gradient():
    yield 0
    (vector() * 2).numpy()


@case(compiles=True)
def masks_and_branches_on_values():
    def masked(net):
        r = residual(net, x := points())
        return r[x[:, 0] > 0.5].sum() if r.mean() > 0 else r[r.argmax()].sum()

    yield from training(network(), loss=masked)


@case()
def repeated_places_in_an_assignment():
    w, z = vector(), torch.zeros(2, dtype=torch.float64)
    z[torch.tensor([0, 0, 1])] = w * 2
    z.sum().backward()
    yield w.grad


@case(compiles=True)
def dynamics_with_detached_positions():
    net, x = network(), points()
    for _ in range(3):
        (force,) = torch.autograd.grad(-net(x).sum(), x)
        x = (x + 0.1 * force).detach().requires_grad_()
    yield x, force


@case(compiles=True)
def gradients_for_results_and_inner_steps():
    net, x = network(), points()
    t = x[:, :1].clone()
    u = net(torch.cat([t, x[:, 1:] * t], 1))
    weights = torch.autograd.grad(grad(u, t).square().sum(), net[0].weight, create_graph=True)
    (weights[0] ** 2).sum().backward()
    yield grads(net), x.grad


@case()
def history_of_pytorchs_before_ours():
    net, leaf = network(), points()
    x = torch.fft.ifft(torch.fft.fft(leaf)).real.contiguous()
    for _ in range(3):
        loss_of(net, x).backward(retain_graph=True)
        yield grads(net), leaf.grad, grad(net(x) * leaf[:, :1], leaf)


@case()
def points_that_pytorch_prepares():
    grid = points()
    yield from training(network(), loss=lambda net: loss_of(net, torch.normal(grid, 0.1) + grid))
    yield grid.grad


@case(compiles=True)
def a_model_under_torch_compile():
    net = network()
    compiled = torch.compile(net, backend="eager")
    yield from training(net, loss=lambda _: compiled(points() * 2).sum())


@case()
def tracing_with_a_result():
    net, x = network(), points() * 2
    torch.jit.trace(net, x)(x).sum().backward()
    yield grads(net)


@case()
def hooks_of_autograds_own():
    net, seen = network(), []
    # As DistributedDataParallel waits for each gradient.
    step = torch.autograd.graph.get_gradient_edge(net[0].weight).node
    step.register_hook(lambda *_: seen.append(net[0].weight.grad.clone()))
    yield from training(net)
    yield seen


@case()
def infinities():
    x = torch.tensor([[0.0, 1.0], [1.0, 2.0]], dtype=torch.float64, requires_grad=True)
    yield grad(x.sqrt().sum(1), x)[:, 1]
    (x - x.detach()).norm(dim=1).sum().backward()
    yield x.grad


@case(compiles=True)
def a_read_from_another_thread():
    loss, seen = loss_of(network()), []
    thread = threading.Thread(target=lambda: seen.append(loss.item()))
    thread.start()
    thread.join()
    yield seen


@pytest.mark.filterwarnings("ignore:`torch.jit.*` is deprecated")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("name", CASES)
def test_a_program_means_the_same(name):
    program, compiles, raises = CASES[name]
    run = compare(program, raises, strict=compiles)
    assert not compiles or (run.compiled and not run.fallbacks), run.report()


@pytest.mark.parametrize(
    "name",
    [
        "reads_before_between_and_after",
        "sums_over_steps",
        "writes_to_plain_tensors",
        "writes_that_autograd_does_not_see",
        "a_step_between_forward_and_backward",
        "dropout_and_noise",
        "masks_and_branches_on_values",
        "infinities",
    ],
)
def test_with_tensors_treated_as_on_another_device(name, monkeypatch):
    monkeypatch.setattr("gradatim.torch.snapshots.CPU", None)
    program, compiles, raises = CASES[name]
    compare(program, raises, strict=compiles, backend="torch")
