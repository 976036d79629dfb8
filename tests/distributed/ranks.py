"""What the ranks of the tests run: `python ranks.py JOB`, in a folder for the results."""

import sys

import numpy as np

import gradatim as gd
from gradatim import distributed
from gradatim.distributed.world import World

POINTS = np.random.default_rng(0).uniform(-1, 1, (23, 2))
CASES = ["eager", "backward", "compiled", "LBFGS", "SSBroyden"]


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
    gd.save(results | collectives(rank) | {"apart": apart(rank)}, f"{rank}.safetensors")


def fail(how):
    if distributed.rank() == 1:
        if how == "exit":
            sys.exit(0)
        raise ValueError("The data is missing.")
    distributed.all_reduce(1.0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
