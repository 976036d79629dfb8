"""Every function of the table, and random programs over it, against plain PyTorch."""

import functools
import random

import pytest
import torch
from pytorch_programs import compare, grad

from gradatim.torch.functions import TABLE, spellings

ROWS = torch.tensor([2, 0, 2])
PLACES = torch.tensor([[1, 0, 3, 3], [2, 2, 0, 1], [0, 1, 2, 3]])
MASK = PLACES > 1
ones = functools.partial(torch.ones, dtype=torch.float64)

# Each sample calls `f` on `x` and `y`, which are 3 × 4 with entries between 0 and 1.
SAMPLES = {
    "acosh arccosh": ["f(x + 1.5)"],
    "abs absolute sign relu F.relu F.leaky_relu F.elu celu F.celu selu F.selu F.softsign "
    "F.relu6 F.hardtanh": ["f(4 * x - 2)", "f((6 * x).detach().round() - 2 + (x - x.detach()))"],
    "add sub subtract": ["f(x, y)", "f(x, 2)", "f(x, y[0], alpha=0.3)", "f(x, PLACES)"],
    "mul multiply div divide true_divide": ["f(x, y)", "f(x, 0.3)", "f(x, PLACES + 1)"],
    "__rsub__ rsub __rdiv__ __rpow__": ["f(x, 1.7)"],
    "pow __pow__ __ipow__": [f"f(x, {n})" for n in ("y", 0, 1, 3, -0.5, 0.37)],
    "arctan2 atan2 hypot logaddexp fmod remainder xlogy special.xlogy": ["f(x, y)"],
    "maximum minimum": ["f(x, y)", "f(x, x.detach())"],
    "addcmul addcdiv": ["f(x, y, x + 1, value=0.5)"],
    "lerp": ["f(x, y, 0.3)"],
    "clamp clip": ["f(x, 0.3, 0.6)", "f(x, max=y)", "f(x - x.detach(), min=0)"],
    "clamp_min clamp_max": ["f(x, 0.5)"],
    "eq __eq__ ne not_equal lt less le less_equal gt greater ge greater_equal": [
        "x * f(x, y) * f(x, 0.5)",
        "x * f(0.1 + 0 * x.float(), 0.1)",
    ],
    "isfinite isinf isnan": ["x * f(x / MASK)"],
    "logical_not __invert__": ["x * f(x > y)"],
    "logical_and logical_or logical_xor __and__ __iand__ __or__ __ior__": ["x * f(x > y, MASK)"],
    "torch.where": ["f(x > y, x, y)", "f(MASK, x, 0.5)"],
    "Tensor.where": ["f(x, x > y, y)"],
    "masked_fill": ["f(x, MASK, 2.0)"],
    "F.gelu": ["f(x)", "f(x, approximate='tanh')"],
    "F.softplus": ["f(x)", "f(x, 3.0, 2.0)"],
    "F.prelu": ["f(x - 0.5, y[0])"],
    "F.linear": ["f(x, y, y[:, 0])", "f(x[None], y)"],
    "F.layer_norm": ["f(x, (4,), y[0], y[1])"],
    "F.batch_norm": ["f(x, ones(4), 2 * ones(4), y[0], y[1])"],
    "F.embedding": ["f(ROWS, x)", "f(ROWS, x, padding_idx=0)"],
    "F.cosine_similarity F.mse_loss F.l1_loss F.binary_cross_entropy_with_logits": ["f(x, y)"],
    "F.huber_loss F.smooth_l1_loss": ["f(3 * x, y)", "f(3 * x, y, reduction='none')"],
    "softmax special.softmax F.softmax log_softmax special.log_softmax F.log_softmax cumsum "
    "cumprod unsqueeze unbind logsumexp special.logsumexp": ["f(x, 1)", "f(x, dim=-2)"],
    "sum mean amax amin": ["f(x)", "f(x, (0, -1), keepdim=True)", "f(x, axis=1)"],
    "prod var std": ["f(x)", "f(x, 1, keepdim=True)"],
    "max min": ["f(x)", "f(x, y)", "f(x, 1).values", "f(x - x.detach(), 0, keepdim=True)[0]"],
    "norm linalg.norm linalg.vector_norm": ["f(x)", "f(x, 1, 1)", "f(x, dim=0, keepdim=True)"],
    "trace det linalg.det": ["f(x[:, :3])"],
    "matmul mm linalg.matmul __rmatmul__": ["f(x, y.T)"],
    "bmm": ["f(x[None], y.T[None])"],
    "mv": ["f(x, y[0])"],
    "dot outer": ["f(x[0], y[0])"],
    "addmm": ["f(x, y[:, :3], y)"],
    "baddbmm": ["f(x[None] * 1, y[None, :, :3], y[None])"],
    "einsum": ["f('bi,ni->bn', x, y)", "f('...i, ...i', [x, y])"],
    "tensordot": ["f(x, y)", "f(x, y, ([1], [1]))"],
    "cross linalg.cross": ["f(x, y, dim=0)"],
    "linalg.vecdot": ["f(x, y)"],
    "detach data": ["x * f(x)"],
    "to type": ["f(x, torch.float32).double()"],
    "Tensor.bool": ["x * f(x * MASK)"],
    "Tensor.copy_": ["f(x, y[0])"],
    "torch.ones torch.zeros": ["x * torch.ones_like(x) + torch.zeros_like(x)"],
    "reshape view": ["f(x, (2, -1))"],
    "unflatten": ["f(x, 1, (2, 2))"],
    "squeeze": ["f(x[:, None, :1])", "f(x[:, None, :1], 1)", "f(x, 0)"],
    "transpose swapaxes swapdims movedim moveaxis": ["f(x[None], 0, 2)"],
    "permute flip": ["f(x, (1, 0))"],
    "repeat tile": ["f(x, (2, 1, 2))"],
    "expand broadcast_to": ["f(x[:1], (2, 3, -1))"],
    "broadcast_tensors": ["f(x[0], y)"],
    "meshgrid": ["f(x[0], y[:, 0], indexing='xy')"],
    "repeat_interleave": ["f(x, 2, dim=0)"],
    "roll": ["f(x, 1, 1)"],
    "F.pad": ["f(x, (1, 2), value=0.5)", "f(x, (1, 2), 'circular')", "f(x, (2, 1), 'reflect')"],
    "cat concat concatenate stack": ["f([x, y.float()], 1)"],
    "hstack vstack column_stack": ["f([x, y])"],
    "split": ["f(x, 3, 1)", "f(x, [1, 2])"],
    "chunk": ["f(x, 3, dim=1)"],
    "__getitem__": [
        f"x[{key}]"
        for key in ("1", "..., None, 1:", "::2, -1", "ROWS", "ROWS, ROWS", "MASK", ":, [0, -1]")
    ],
    "__setitem__": [
        f"(f(x, {key}, {value}), x)[1]"
        for key, value in [("1", "y[0]"), ("MASK", 2), ("(..., [2, 0])", "y[:, 2:]")]
    ],
    "select": ["f(x, 1, -1)"],
    "narrow": ["f(x, 1, -3, 2)"],
    "index_select": ["f(x, 1, ROWS)"],
    "index_add": ["f(x, 0, ROWS, y)"],
    "gather": ["f(x, 1, PLACES[:2])"],
    "scatter_add": ["f(x, 1, PLACES[:2], y[:2])"],
}
SAMPLES = {name: samples for names, samples in SAMPLES.items() for name in names.split()}
NAMES = sorted({entry.name for entry in TABLE.values()} - {"cuda"})
IN_FLOAT32 = ("to", "type", "float", "cat", "concat", "concatenate", "stack")


def samples_of(name):
    """Return each sample as a function of `x` and `y`, for each spelling of `name`."""
    return [
        eval(f"lambda x, y: {sample}", globals() | {"f": function})
        for function in spellings(name)
        if function in TABLE and not (TABLE[function].compares and TABLE[function].writes)
        for sample in SAMPLES.get(name, ["f(x)"])
    ]


def operands():
    return [(0.1 + 0.8 * torch.rand(3, 4, dtype=torch.float64)).requires_grad_() for _ in "xy"]


def total(results):
    results = results if isinstance(results, tuple) else [results]
    return sum((r * torch.rand(r.shape, dtype=torch.float64)).sum() for r in results)


def with_two_derivatives(function):
    x, y = operands()
    value = total(function(x * 1, y * 1)) + (x * y).sum()
    slope = grad(value, x)
    (value + total(slope)).backward()
    yield value, slope, x.grad, y.grad


def works_on_pytorch(sample):
    """Whether this spelling takes these arguments, and has a second derivative."""
    try:
        return bool(list(with_two_derivatives(sample)))
    except (RuntimeError, TypeError):
        return False


def test_each_sample_is_of_a_function_in_the_table():
    assert set(SAMPLES) <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_function_has_pytorchs_values_and_derivatives(name, request):
    samples = list(filter(works_on_pytorch, samples_of(name)))
    assert samples
    if not request.config.getoption("--full"):
        samples = samples[: len(SAMPLES.get(name, "f"))]
    for sample in samples:
        program = functools.partial(with_two_derivatives, sample)
        tolerance = 1e-6 if name in IN_FLOAT32 else 1e-10
        assert compare(program, tolerance=tolerance, backend="numpy", strict=True).compiled


def random_program(seed):
    """Chain samples, with reads, writes and gradients among them, over two steps."""
    choices = random.Random(seed)
    names = choices.choices([n for n in NAMES if n not in IN_FLOAT32], k=6)
    samples = [choices.choice(list(filter(works_on_pytorch, samples_of(n)))) for n in names]
    actions = choices.choices(["none", "none", "none", "grad", "read", "write", "view"], k=6)
    x, y = operands()
    for _ in range(2):
        values = [x * 1, y * 1]
        for sample, action in zip(samples, actions, strict=True):
            result = sample(*[value.clone() for value in values[-2:]])
            flat = (result[0] if isinstance(result, tuple) else result).double().reshape(-1)
            value = 0.1 + 0.8 * torch.sigmoid(flat.repeat(12)[:12].view(3, 4) + values[-1])
            if action == "grad":
                value = 0.1 + 0.8 * torch.sigmoid(grad(value, y, materialize_grads=True) + value)
            elif action == "read":
                yield value.detach().numpy()
            elif action == "write":
                value *= 0.9
            elif action == "view":
                value[1].mul_(0.9)
            values.append(value)
        loss = total(values[-1])
        loss.backward()
        yield loss, x.grad, y.grad


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program(seed):
    compare(functools.partial(random_program, seed), tolerance=1e-7)
