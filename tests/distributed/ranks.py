"""What the ranks of the tests run: `python ranks.py JOB`, in a folder for the results."""

import contextlib
import sys
from unittest import mock

import numpy as np

import gradatim as gd
from gradatim import distributed
from gradatim.distributed.world import World
from gradatim.optim import damped, linearization

POINTS = np.random.default_rng(0).uniform(-1, 1, (23, 2))
CASES = ["eager", "backward", "compiled", "LBFGS", "SSBroyden"]
SOLVERS = {
    "QR": {"_CHEAP": 1e9},
    "streamed Gram": {"_CHEAP": 0, "_LEAST_IN_SINGLE": 1e9, "MOST_STORED": 200},
    "conjugate gradients": {"MOST_SIDE": 0, "_MOST_SKETCH_ROWS": 8, "_CG_PROGRESS": 1e-24},
}


def loss(net, points):
    x = gd.to_tensor(points, stop_gradient=False)
    u = net(x)[:, 0]
    return gd.mean((gd.calculus.laplacian(u, x) + u - x[:, 0]) ** 2)


def train(case, points, exchanges=(), backend="native"):
    """Return the loss and the parameters, the number of steps, and that of exchanges."""
    gd.seed(distributed.rank())
    net, unused = gd.nn.MLP([2, 5, 1]), gd.nn.Parameter(1.0)
    params = [*net.parameters(), unused]
    if case in ("LBFGS", "SSBroyden"):
        optimizer = getattr(gd.optim, case)(params)
    else:
        optimizer = gd.optim.AdamW(params, lr=0.05, clip_norm=0.3)
    optimizer = distributed.DataParallel(optimizer, len(points))
    before = len(exchanges)

    def step(points):
        if case != "backward":
            return optimizer.minimize(loss(net, points))
        optimizer.zero_grad()
        loss(net, points).backward()
        optimizer.step()
        return 0.0

    if hasattr(optimizer, "run"):
        result = optimizer.run(loss, net, points, max_iter=6)
        last, steps = result.loss, result.evaluations
    else:
        step, steps = step if case == "eager" else gd.jit(step, backend), 4
        last = [float(step(points)) for _ in range(steps)][-1]
    return np.append(gd.tree.ravel(params)[0].numpy(), last), steps, len(exchanges) - before


def least_squares(points, **limits):
    """Return the parameters and the loss, with these limits on how J is held and factored."""
    gd.seed(distributed.rank())
    net, seen = gd.nn.MLP([2, 5, 1]), []
    optimizer = distributed.DataParallel(gd.optim.LevenbergMarquardt(net.parameters()), len(points))

    def residuals(x):
        return (net(x)[:, 0] - gd.sin(3 * x[:, 0])) / len(x) ** 0.5, net(np.zeros((1, 2))) / 9

    # Only the rank with no rows has a callback.
    callback = None if len(points) else seen.append
    with contextlib.ExitStack() as stack:
        for name, limit in limits.items():
            module = damped if hasattr(damped, name) else linearization
            stack.enter_context(mock.patch.object(module, name, limit))
        result = optimizer.run(gd.jit(residuals, "numpy"), points, max_iter=4, callback=callback)
    return np.append(gd.tree.ravel(net.parameters())[0].numpy(), result.loss)


def collectives(rank):
    @gd.jit
    def compiled(x):
        first, second = distributed.all_reduce(x), distributed.all_reduce(10 * x)
        # The ranks use different results, in different orders.
        return [second - first, second, x][rank]

    model = gd.nn.Module()
    model.weight = gd.nn.Parameter([float(rank)])
    model.register_buffer("count", np.array(rank))
    array = distributed.broadcast([model, np.full(2, rank)], root=2)[1]
    try:
        distributed.broadcast(gd.zeros(1 + rank))
    except ValueError as error:
        refusal = str(error)
    values = np.array([rank, np.nan if rank == 1 else 0], np.float32)
    return {
        "in turn": [compiled(float(rank + k)).item() for k in (0, 1)],
        "reduced": [distributed.all_reduce(values, op).numpy() for op in ("mean", "max", "min")],
        "counts": [
            distributed.all_reduce(rank > 0).item(),
            distributed.all_reduce(rank - 1, "min").item(),
        ],
        "broadcast": [model.weight.item(), model.count.item(), *array],
        "refusal": refusal,
        "shards": [distributed.shard(gd.arange(n)).tolist() for n in (2, 7)],
        "threads": gd.get_num_threads(),
    }


def refusals(rank):
    x = gd.nn.Parameter([1.0, 2.0])
    optimizer = distributed.DataParallel(gd.optim.LBFGS([x]), rows=1)
    with gd.no_grad():
        x[0] += 1e-15 * (rank == 2)
    calls = {
        # An empty shard's sum([]) is an integer.
        "dtype": lambda: distributed.all_reduce(sum([0.5] * rank)),
        "op": lambda: gd.jit(lambda x: distributed.all_reduce(x, "min" if rank else "max"))(1.0),
        "drift": lambda: optimizer.run(lambda: gd.sum(x**4)),
    }
    messages = {}
    for name, call in calls.items():
        try:
            call()
        except (ValueError, RuntimeError) as error:
            messages[name] = str(error)
    return messages


def clipped(rank):
    """The mean gradient is (3, 4), though only one rank's loss reaches `b`, and none's `c`."""
    found = []
    for wrap in (lambda step: step, gd.jit):
        for clip, limit in ((gd.optim.clip_grad_norm_, 1), (gd.optim.clip_grad_value_, 3.5)):
            a, b, c = params = [gd.nn.Parameter(value) for value in (0.0, 0.0, 1.0)]
            sgd = gd.optim.SGD(params, lr=1, weight_decay=0.5)
            distributed.DataParallel(sgd, rows=[1, 1, 2][rank])

            def step(a=a, b=b, params=params, sgd=sgd, clip=clip, limit=limit):
                (16 * b - 6 * a if rank == 0 else 6 * a).backward()
                clip(params, limit)
                sgd.step()

            wrap(step)()
            found.append([a.item(), b.item(), c.item()])
    return found


def in_pieces(rank):
    module = sys.modules[World.__module__]
    sizes, limit, messages = [], module._LARGEST_MESSAGE_BYTES, module._messages
    module._LARGEST_MESSAGE_BYTES = 64
    module._messages = lambda vector: [sizes.append(m.nbytes) or m for m in messages(vector)]
    x = np.arange(21.0).reshape(3, 7) * (rank + 1)
    found = distributed.all_reduce(x).numpy(), distributed.broadcast(x, root=1), max(sizes)
    module._LARGEST_MESSAGE_BYTES, module._messages = limit, messages
    return found


def apart(rank):
    """Only one rank's loss reaches `b`, and then the rows change under a compiled step."""
    a, b = gd.nn.Parameter(0.0, "float32"), gd.nn.Parameter(0.0)
    optimizer = distributed.DataParallel(gd.optim.SGD([a, b], lr=1), rows=[1, 1, 2][rank])
    step = gd.jit(lambda: optimizer.minimize(a + 8 * b if rank == 0 else 2 * a))
    step()
    distributed.DataParallel(optimizer, rows=[1, 0, 0][rank])
    step()
    return [a.item(), b.item()]


def on_engine(backend):
    points = np.split(POINTS, [16])[distributed.rank()]
    gd.save(train("compiled", points, backend=backend)[0], f"{distributed.rank()}.safetensors")


def everything():
    rank, exchanges, reduce = distributed.rank(), [], World.all_reduce
    World.all_reduce = lambda *args: exchanges.append(None) or reduce(*args)
    points = np.split(POINTS, [16, 16])[rank]
    results = {case: train(case, points, exchanges) for case in CASES}
    results |= {name: least_squares(points, **limits) for name, limits in SOLVERS.items()}
    results |= {job.__name__: job(rank) for job in (apart, clipped, refusals, in_pieces)}
    gd.save(results | collectives(rank), f"{rank}.safetensors")


def fail(how):
    if distributed.rank() == 1:
        if how == "exit":
            sys.exit(0)
        raise ValueError("The data is missing.")
    distributed.all_reduce(1.0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
