import numpy as np

from operator_table import Input, between, case, elementwise, given, integers, positive

NOTES = {
    "nn.functional.relu": "Its derivative at zero is zero.",
    "nn.functional.leaky_relu": "At zero it has the slope of the negative side.",
    "nn.functional.elu": "At zero it has the derivatives of the negative side.",
    "nn.functional.max_pool2d": "Of equal entries in a window, the first gets the gradient.",
    "nn.functional.l1_loss": "Where the two are equal, its derivative is zero.",
}

F = "xp.nn.functional"
_SMOOTH = [0.0, 1e-9, -1e-3, 30.0, -30.0]


def _distinct(shape):
    """Entries that lie well apart, so that no maximum changes hands."""
    return Input(lambda rng, shape: rng.permutation(np.prod(shape)).reshape(shape) - 9.5, shape)


CASES = [
    elementwise(f"{F}.relu(x)", precise="max(x, 0)"),
    case(f"y = 2 * x; {F}.relu(y, inplace=True); y", (2, 3), reference="np.maximum(2 * x, 0)"),
    elementwise(f"{F}.leaky_relu(x, 0.25)", precise="x if x > 0 else x / 4"),
    elementwise(f"{F}.elu(x, 1.5)", precise="x if x > 0 else 1.5 * mp.expm1(x)", points=[-40.0]),
    elementwise(f"{F}.gelu(x)", precise="x * mp.ncdf(x)", points=[*_SMOOTH[:3], 9.0, -30.0]),
    elementwise(
        f"{F}.gelu(x, approximate='tanh')",
        precise="x * mp.sigmoid(mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3))",
        points=[*_SMOOTH[:3], 7.0, -12.0],
    ),
    elementwise(f"{F}.silu(x)", precise="x * mp.sigmoid(x)", points=_SMOOTH),
    elementwise(f"{F}.mish(x)", precise="x * mp.tanh(mp.log1p(mp.exp(x)))", points=_SMOOTH),
    elementwise(f"{F}.softplus(x)", precise="mp.log1p(mp.exp(x))", points=_SMOOTH),
    case(f"{F}.softplus(x, beta=2, threshold=0.1)"),
    elementwise(f"{F}.sigmoid(x)", precise="mp.sigmoid(x)"),
    elementwise(f"{F}.logsigmoid(x)", precise="-mp.log1p(mp.exp(-x))"),
    elementwise(f"{F}.tanh(x)", precise="mp.tanh(x)"),
    case(f"{F}.softmax(x, dim=0)"),
    case(f"{F}.log_softmax(x, -1)"),
    case(f"{F}.layer_norm(x, (3,))"),
    case(f"{F}.layer_norm(x, (2, 2), y, z, eps=0.1)", (2, 2, 2), (2, 2), (2, 2)),
    case(f"{F}.layer_norm(x, (3,))", (0, 3)),
    case(f"{F}.batch_norm(x, None, None, y, z, training=True)", (3, 2, 2), (2,), (2,)),
    case(f"{F}.batch_norm(x, y, z, u)", (2, 3), (3,), positive((3,)), (3,)),
    case(f"d = {F}.dropout(x, 0.75); xp.where(d == 0, 4 * x, d)", reference="4 * x"),
    case(f"{F}.embedding(x, y)", integers(0, 4, (2, 3)), (4, 2)),
    case(f"{F}.linear(x, y, z)", (2, 1, 3), (2, 3), (2,)),
    case(f"{F}.conv1d(x, y, z, stride=2, padding=1)", (2, 2, 5), (3, 2, 3), (3,)),
    case(f"{F}.conv1d(x, y, padding='same', dilation=2, groups=2)", (4, 4), (2, 2, 2)),
    case(f"{F}.conv1d(x, y)", (0, 2, 4), (1, 2, 2)),
    case(f"{F}.conv2d(x, y, z, (2, 1), (1, 0), (1, 2), 2)", (2, 2, 3, 4), (4, 1, 2, 2), (4,)),
    case(f"{F}.conv3d(x, y, z, (1, 2, 1), (0, 1, 0))", (1, 2, 2, 2), (1, 1, 2, 2, 1), (1,)),
    case(f"{F}.conv_transpose1d(x, y, z, 2, 1, 1, 2)", (2, 2, 3), (2, 1, 3), (2,)),
    case(f"{F}.conv_transpose2d(x, y, dilation=(1, 2))", (1, 2, 2), (1, 2, 2, 2)),
    case(f"{F}.interpolate(x, scale_factor=1.5)", (2, 1, 3)),
    case(f"{F}.interpolate(x, (3, 2), mode='bilinear')", (2, 1, 2, 3)),
    case(f"{F}.grid_sample(x, y, align_corners=False)", (2, 1, 2, 3), (2, 1, 2, 2)),
    case(f"{F}.avg_pool2d(x, 2)", (2, 1, 4, 3)),
    case(f"{F}.avg_pool2d(x, 3, 2, 1, ceil_mode=True)", (1, 4, 3)),
    case(f"{F}.avg_pool2d(x, (2, 3), 2, 1, True, count_include_pad=False)", (1, 3, 4)),
    case(f"{F}.max_pool2d(x, 2)", _distinct((2, 1, 4, 3))),
    case(f"{F}.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True)", _distinct((1, 4, 4))),
    case(f"{F}.scaled_dot_product_attention(x, y, z, is_causal=True)", (2, 2, 2), (3, 2), (3, 1)),
    case(
        f"{F}.scaled_dot_product_attention(x, y, z, u, scale=0.3)",
        (3, 2),
        (2, 2),
        (2, 2),
        given([[True, True], [False, False], [False, True]]),
    ),
    case(
        f"{F}.scaled_dot_product_attention(x, y, z, u, enable_gqa=True)",
        (4, 1, 2),
        (2, 2, 2),
        (2, 2, 1),
        (1, 2),
    ),
    case(f"{F}.mse_loss(x, y)", (2, 3), (2, 3)),
    case(f"{F}.l1_loss(x, y, reduction='sum')", positive((3,)), given([-1.0, 3.0, 0.0])),
    case(f"{F}.huber_loss(x, y, 'none', 4.0)", (3,), given([-9.0, 9.0, 0.0])),
    case(f"{F}.smooth_l1_loss(x, y, beta=4.0)", (3,), given([-9.0, 9.0, 0.0])),
    case(f"{F}.smooth_l1_loss(x, y, beta=0)", (2,), given([-9.0, 9.0])),
    case(f"{F}.binary_cross_entropy_with_logits(x, y)", (2, 3), between(0, 1, (2, 3))),
    case(
        f"{F}.binary_cross_entropy_with_logits(x, y, z, reduction='none', pos_weight=u)",
        (2, 2),
        given([[0.0, 1.0], [0.25, 1.0]]),
        positive((2, 1)),
        positive((2,)),
    ),
    case(f"{F}.normalize(x)"),
    case(f"{F}.normalize(x, 3, 0, eps=50.0) + {F}.normalize(x, 1, -1)", positive((2, 3))),
    case(f"{F}.cosine_similarity(x, y, dim=-1)", (2, 3), (3,)),
    case(f"{F}.one_hot(x, 5)", integers(0, 4, (2, 3))),
    case(f"{F}.one_hot(x)", given([2, 0]), data_dependent=True),
    case(f"{F}.cross_entropy(x, y)", (4, 3), integers(0, 3, (4,))),
    case(
        f"{F}.cross_entropy(x, y, z, ignore_index=1, label_smoothing=0.2)",
        (2, 3, 2),
        given([[0, 1], [2, 0]]),
        positive((3,)),
    ),
    case(
        f"{F}.cross_entropy(x, y, z, reduction='none', label_smoothing=0.1)",
        (2, 3),
        positive((2, 3)),
        positive((3,)),
    ),
]
