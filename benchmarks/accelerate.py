"""Time PyTorch programs with and without `gradatim.torch`, and check that their losses agree.

Name programs of this file, or with --deepxde the examples in that folder of a checkout of DeepXDE.
"""

import argparse
import contextlib
import functools
import io
import itertools
import os
import runpy
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import nn

from gradatim.torch import accelerate


def mlp(*widths, activation=nn.Tanh):
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def grad(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def laplacian(u, x):
    du = grad(u, x)
    return grad(du[:, :1], x)[:, :1] + grad(du[:, 1:], x)[:, 1:]


def burgers(rows=10_000, spread=0):
    net, steps = mlp(2, *[20] * 8, 1), itertools.count()

    def loss():
        x = torch.rand(rows + next(steps) % (spread + 1), 2, requires_grad=True)
        du = grad(u := net(x), x)
        return (du[:, 1:] + u * du[:, :1] - 0.01 * grad(du[:, :1], x)[:, :1]).square().mean()

    return net, loss


def plate(rows=4096):
    net, x = mlp(2, *[32] * 4, 1), torch.rand(rows, 2, requires_grad=True)
    return net, lambda: (laplacian(laplacian(net(x), x), x) - 1).square().mean()


def forces(atoms=1000, neighbours=16):
    net = nn.ModuleList([nn.Embedding(5, 32), mlp(16, 32, 32), mlp(32, 32, 1, activation=nn.SiLU)])
    kinds, centres = torch.randint(5, (atoms,)), torch.linspace(0, 2, 16)
    i = torch.arange(atoms).repeat_interleave(neighbours)
    j = (i + torch.randint(1, atoms, i.shape)) % atoms
    targets = torch.randn(atoms, 3)

    def loss():
        x, features = torch.rand(atoms, 3, requires_grad=True), net[0](kinds)
        basis = torch.exp(-10 * ((x[i] - x[j]).norm(dim=1, keepdim=True) - centres) ** 2)
        messages = torch.zeros(atoms, 32).index_add_(0, i, net[1](basis) * features[j])
        return nn.functional.mse_loss(-grad(net[2](features + messages).sum(), x), targets)

    return net, loss


def regression(rows=256, width=64):
    net, x, y = mlp(width, width, width, 1), torch.rand(rows, width), torch.rand(rows, 1)
    return net, lambda: nn.functional.mse_loss(net(x), y)


def cnn():
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3), nn.ReLU()
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5 * 5, 10))
    x, labels = torch.rand(32, 1, 16, 16), torch.randint(10, (32,))
    return net, lambda: nn.functional.cross_entropy(net(x), labels)


PROGRAMS = {
    "burgers": burgers,
    "resampled": functools.partial(burgers, 2000, spread=10**6),
    "plate": plate,
    "forces": forces,
    "regression": regression,
    "wide_regression": functools.partial(regression, 1024, 1024),
    "cnn": cnn,
}


class Clock:
    """Times the steps, for three seconds after the tenth."""

    def __init__(self):
        self.ticks = [time.perf_counter()]

    def tick(self):
        """Return whether to go on."""
        self.ticks.append(time.perf_counter())
        return len(self.ticks) < 20 or self.ticks[-1] - self.ticks[10] < 3

    def step(self):
        return statistics.median(b - a for a, b in itertools.pairwise(self.ticks[10:]))


def own_program(name, device):
    """Return the loss after ten steps, and the time of a step."""
    torch.manual_seed(0)
    with torch.device(device) if device != "cpu" else contextlib.nullcontext():
        net, loss = PROGRAMS[name]()
        optimizer, clock, losses = torch.optim.Adam(net.parameters(), 1e-4), Clock(), []
        while clock.tick():
            optimizer.zero_grad()
            (value := loss()).backward()
            optimizer.step()
            losses.append(value.item())
    return losses[10], clock.step()


def deepxde_example(name, folder):
    """Run the example as far as its first `train`, and measure there."""
    os.environ.update(DDE_BACKEND="pytorch", MPLBACKEND="Agg")
    (path,) = folder.resolve().glob(f"*/{name}.py")
    os.chdir(path.parent)
    sys.path[:0] = str(path.parent), str(path.parents[2])
    import deepxde

    class Timer(deepxde.callbacks.Callback):
        def on_epoch_end(self):
            self.model.stop_training = not clock.tick()

    class Measured(BaseException):
        pass

    def measure(model, *args, batch_size=None, **ignored):
        options = {"batch_size": batch_size, "display_every": 10**9}
        loss = train(model, iterations=10, **options)[1].loss_train.sum()
        train(model, iterations=10**8, callbacks=[Timer()], **options)
        raise Measured(float(loss), clock.step())

    clock, train, deepxde.Model.train = Clock(), deepxde.Model.train, measure
    deepxde.config.set_random_seed(0)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except Measured as result:
        return result.args


def measured(work, accelerated):
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with quiet[0], quiet[1], accelerate() if accelerated else contextlib.nullcontext() as run:
        return *work(), run and run.compiled / (run.compiled + run.fallbacks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--deepxde", type=Path, metavar="EXAMPLES")
    parser.add_argument("--device", default="cpu")
    options, ratios = parser.parse_args(), []
    print("| Program | PyTorch, ms | gradatim, ms | Speed-up | Compiled |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh_process:
        for name in options.names:
            program = deepxde_example if options.deepxde else own_program
            work = functools.partial(program, name, options.deepxde or options.device)
            theirs, ours = fresh_process.map(measured, [work] * 2, [False, True])
            assert abs(ours[0] / theirs[0] - 1) < 2e-3, (name, ours, theirs)
            ratios.append(theirs[1] / ours[1])
            times = f"{theirs[1] * 1e3:.3g} | {ours[1] * 1e3:.3g}"
            print(f"| `{name}` | {times} | {ratios[-1]:.2f}× | {ours[2]:.0%} |", flush=True)
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f}× | |")


if __name__ == "__main__":
    main()
