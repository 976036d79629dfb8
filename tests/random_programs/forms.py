"""The expressions that random programs are made of, beside the table's entries.

{a} is a recent value and {b} any. {w} is a weight matrix for the last axis of {a}, {wt} such a one
transposed, and {bias} goes with them. {c} is like a row of {a}, {m} like {a}, and {s} a scalar.
{i} is a column and {j} an array of them; {r} is a range of rows and {k} an array of them. {n} is an
order, {axis} an axis and {act} an activation of {a}.
{ws} is a stack of weight matrices and {w3} weights for two axes. {e} names rows for many edges, and
{to} names one of a few rows for each row of {a}, which {few} has.
What doesn't fit the shapes is drawn again.
"""


def _forms(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(";")]


ACTIVATIONS = _forms("""
xp.tanh({a}); xp.tanh({a}); xp.tanh({a}); xp.sin({a}); xp.sin(2 * {a} + 0.3); xp.exp(-{a} * {a})
xp.nn.functional.silu({a}); xp.nn.functional.gelu({a}); xp.nn.functional.softplus({a})
xp.nn.functional.mish({a}); xp.nn.functional.elu({a}); xp.nn.functional.relu({a}) ** 3
xp.special.expit({a}); {a} * xp.tanh({a}); {a} + xp.sin({a}) ** 2; xp.tanh(xp.sin({a}) / 3 - {a})
xp.cos(3 * {a}) * xp.exp(-{a} * {a} / 2); xp.atan({a}); xp.special.erf({a}); xp.tanh({s} * {a})
{a} / (1 + xp.exp(-{a})); xp.log(1 + {a} * {a}); xp.sin({a}) * xp.cos({a}); xp.tanh({a}) - {a}
xp.sqrt(1 + {a} ** 2); xp.cosh(xp.tanh({a})); xp.tanh({c} * {a}); xp.sin({a}) + xp.sin({a})
xp.where({a} > 0.0123, xp.log(0.5 + {a}), xp.sin({a})); ruled(xp, {a}); cubed({a}, 1) / 9
""")
ROW_WISE = _forms("""
{act}; {act}; {act}; {act}; {act}; {act}; xp.cos({a}) * {b}; {a} / (2 + xp.cos({b})); {a} * {m}
(1.5 + xp.tanh({a})) ** xp.sin({b}); {a} * {b}; {a} * {b}; {a} + {b}; {a} - 0.5 * {b}; -{a}
2 * {a}; {a} / 3; {a} ** 3; {a} * {s}; {a} + 0; {a} + {a}; {a} - {a}; {a} * {c}[{i}]; {a} + {c}
xp.tanh({a} @ {w}); xp.sin({a} @ {wt}.T); {a} @ {w}; {a} @ {c}; ({wt} @ {a}.T).T; {a} * {c}
{a}[:, {i}]; {a}[:, {i}, None]; {a}[:, :1]; {a}[:, 1:]; {a}[:, ::-1]; {a}[:, ::2]; {a}[:, None]
{a}[:, {j}]; {a}.T[{i}]; {a}[:, :, 0]; {a}[..., None, :]; {a}.T; ({a}.T * {b}.T).T
xp.concat([{a}, {b}], axis=1); xp.concat([{b}, {a}], axis=-1); xp.stack([{a}, {b}], axis=1)
xp.pad({a}, ((0, 0), (1, 2))); {a}.sum(axis=1, keepdims=True); {a}.mean(axis=-1)
xp.max({a}, axis=-1); xp.min({a}, axis=1, keepdims=True); xp.special.softmax({a}, axis=-1)
xp.special.logsumexp({a}, axis=1); xp.cumsum({a}, axis=1); xp.prod({a}, axis=-1); xp.sort({a})
xp.where({a} > 0.0123, {a} * {b}, xp.sin({b})); xp.where({a} > 0.3, xp.sqrt({a} - 0.2), {b})
xp.where({b} > 0.0123, {act}, 0.5); xp.maximum({a}, {b} + 0.0123); xp.abs({a} - 0.0123)
xp.clip({a}, -0.4321, 0.4321); ({a}[:, :, None] * {b}[:, None, :]).sum(axis=1); ({a} * {b})[:, {i}]
written({a}, (..., slice(0, 1)), {b}); written({a}, (..., {i}), {s}); {a}[:, 0] + 2 * {b}[:, -1]
{b}[:, 0] * {a}[:, 0] - 3 * {b}[:, 0] * {a}[:, -1]; xp.einsum('ni,nj->nij', {a}, {b})
{a}.detach(); {b}.detach(); frozen({b}); xp.to_tensor({b}); xp.func.stop_gradient({a})
""")
MIXING = _forms("""
{a} - {a}.mean(axis=0); {a} * {b}.sum(); {a}[::-1]; xp.concat([{a}[1:], {a}[:1]]); {a} @ {b}.T
{a}[{r}]; {a}[{r}]; xp.concat([{a}, {b}]); {a}.reshape(-1); {a} * {b}[0]; {a}[1:] * {b}[:-1]
{a}.reshape({a}.shape[::-1]); {a}.T @ {b}; {a}.mean(); {a}[{k}]; {a} - xp.max({b}, axis=0)
xp.cumsum({a}, axis=0); {a} / xp.sqrt(0.1 + xp.var({a}, axis=0)); xp.index_add({b}, 0, {k}, {a}[0])
hooked({a}, 1); hooked({a}, 2); cubed({a}, 1); cubed({a}, 2); xp.min({a}); {a}.sum(axis=0)
xp.max({a} * {m} + {a}, axis=0) * ({a} * {m}); xp.operator(lambda p: xp.min(p * p - p, axis=0))({a})
""")
#: Functions that are analytic within reach of the references' circle.
TRANSFORMS = _forms("""
xp.func.jvp(lambda p: xp.sin(p) * {b}, ({a},), (xp.cos({a}),))[1]
xp.func.jvp(lambda p: xp.tanh(p @ {w}), ({a},), ({m},))[1]
xp.func.taylor(lambda p: xp.sin(xp.sin(p) @ {w}), {a}, {n})[-1]
xp.func.taylor(lambda p: xp.exp(xp.cos(p)) * {b}, {a}, {n}, {m})[-1]
xp.func.derivative(lambda p: p * xp.tanh(p * {s}), {n})({a})
xp.func.grad(lambda p: xp.sum(xp.sin(p * {b}) * p))({a})
xp.func.vjp(lambda p: xp.sin(p - p.mean(axis=0)), {a})[1]({m})[0]
xp.func.vmap(xp.func.grad(lambda p: xp.sum(xp.tanh(p @ {w}))))({a})
xp.func.vmap(xp.func.jacfwd(lambda p: xp.tanh(p @ {w})))({a})
xp.func.vmap(xp.func.jacrev(lambda p: xp.sin(p) * p[0]))({a})
xp.func.vmap(xp.func.laplacian(lambda p: xp.sum(xp.sin(p @ {w}))))({a})
xp.func.vmap(xp.func.hessian(lambda p: xp.sin(p @ {c})))({a}[:2])
xp.func.hvp(lambda p: xp.sum(xp.sin(p) * p[::-1]), {a}[0], {m}[0])
""")
#: What a gradient is taken of, and its seeds.
OUTPUTS = [
    *[(f"[{text}]", "None") for text in _forms("{a}; {a}; {a}.sum(); {a}.sum(); {a}.mean()")],
    *[(f"[{text}]", "None") for text in _forms("{a}[:, {i}]; {a}[:, {i}]; {a}[:, {i}].sum()")],
    ("[2 * {a}.sum() - {b}.mean()]", "None"),
    ("[{a}, {b}]", "None"),
    *[("[{a}]", seed) for seed in ("[xp.ones_like({a})]", "[xp.cos({a})]", "[{m}]")],
]
#: What physics-informed code makes of derivatives.
RESIDUALS = _forms("""
{a} + {b}; {a} + {b}; {a} - 0.01 * {b}; {a} * {b}; {a} + {s} * {b}; {a} - {m}; {a} ** 2; {a} / 4
{a}[:, 0] + {b}[:, -1]; {a}[:, :1] * {b}[:, -1:]; {a}[:, {i}] - {b}[:, 0] * {a}[:, 0]; {a}[{r}]
{a}.sum(axis=1, keepdims=True); xp.exp(xp.sin({b})) * {a}; {a}[:, {i}, None]; {a} - {a}; {act}
xp.concat([{a}, {b}], axis=1); {b}.detach(); xp.where({m} > 0, {a}, 2 * {b}); {a} * {c}; -{a}
""")
TERMS = _forms("""
xp.mean({a} ** 2); xp.mean({a} ** 2); xp.sum(xp.sin({a})); xp.mean(xp.cos({a})); xp.sum({a} * {m})
xp.mean({a}[{r}] ** 2); xp.mean({a}[{r}] ** 2); xp.mean({a}[{r}]) ** 2; xp.max({a} * {a})
xp.mean(xp.abs({a} - 0.0123)); xp.mean({a}[{k}] ** 2); xp.sum(xp.mean({a}, axis=0) ** 2)
xp.mean(xp.where({a} > 0.0123, xp.sqrt({a} + 0.2), 0)); xp.mean({a}[{r}]) * xp.mean({a}[{r}] ** 2)
""")
#: For scalars.
LOSSES = _forms("""
{a} + {b}; {a} + 10 * {b}; xp.log(0.01 + {a} * {a}); xp.log(2 + xp.abs({a})) + {b}; {a} * {b}
xp.sqrt(1 + {a} * {a}); {a} / (1 + {b} * {b}); xp.exp(-{s}) * {a} + {b}; xp.maximum({a}, {b} + 0.1)
xp.where({a} > 0.123, xp.sin({a}), {b}); {a} * xp.tanh({b})
""")
#: For large arrays.
MATRICES = _forms("""
{a}.sum(axis={axis}); {a}.mean(axis={axis}, keepdims=True); xp.max({a}, axis={axis}); xp.sum({a})
xp.min({a}, axis={axis}, keepdims=True); xp.max({a}); ({a} * {b}).sum(axis={axis}); {a} * {b}
{a} - {b}; {a} * {m}; {a} + {c}; {act}; {a} @ {w}; {a} @ {wt}.T; {a} @ {c}; {a}.T @ {b}; {a}.T
{a} @ {b}.T; {b} @ {a}; {a}[{k}]; {a}[..., {j}]; {a}[{r}]; {a}[..., 1:]; {a}[..., ::2]; {a}[::-1]
xp.special.softmax({a}, axis={axis}); xp.special.logsumexp({a}, axis={axis}); {a}.reshape(-1)
xp.var({a}, axis={axis}); xp.concat([{a}, {b}], axis={axis}); xp.index_add({a}, 0, {k}, {b}[0])
xp.where({m} > 0, {a}, {b}); {a} - xp.max({a}, axis={axis}, keepdims=True); {a}[:, None] * {b}[:2]
xp.take_along_axis({a}, xp.argmax({m}, axis={axis}, keepdims=True), axis={axis}); {a}.mT @ {a}
xp.sum(xp.astype({m} > 0, {a}.dtype) * {a}, axis={axis}); xp.cumsum({a}, axis={axis}) / 30
xp.max({a} * {m} + {a}, axis={axis}, keepdims=True) * ({a} * {m})
""")
#: From particles to their pairs or edges, and to the members of an ensemble.
SPREADING = _forms("""
{a}[..., None, :] - {b}[..., None, :, :]; {a}[..., None, :] * {a}[..., None, :, :]; {a}[{e}]
xp.einsum('...if,...jf->...ijf', {a}, xp.cos({a})); {a}[{e}] - {a}[{e}][::-1]; {a} @ {ws}
""")
LAYERS = _forms("""
{a} @ {w} + {bias}; {a} @ {wt}.T; xp.tanh({a} @ {w}); xp.sin({a} @ {w} + {bias})
xp.tanh({a} @ {ws})
""")
ON_PAIRS = _forms("""
{act}; {act}; {a} * {b}; {a} * {b}[..., None, :, :]; {a} + {b}[..., None, :]; {a} * {b}[..., :1]
xp.concat([{a}, {b}], axis=-1); {a}[..., 1:]; {a}[..., ::-2]; xp.swapaxes({a}, -2, -3); {a}.mT
xp.special.softmax({a}, axis=-2); xp.max({a}, axis=-1, keepdims=True); {a} * {m}; {a}[..., {j}]
xp.sqrt(0.1 + ({a} * {a}).sum(axis=-1, keepdims=True)); {a}[..., 1:, :]; {a}[..., ::-1, :]
xp.where({a}[..., :1] > 0.0123, {a}, 0.5); {a}[..., None] * {c}[:3]; {a} * {b}[{to}]; {a} @ {ws}
xp.einsum('...ik,iok->...o', {a}, {w3}); xp.einsum('...if,...jf->...ij', {a}, {b}) / 9
""")
GATHERING = _forms("""
{a}.mean(axis=-2); {a}.mean(axis=-3); {a}.mean(axis=0); {a}.mean(axis=(-1, -2))[..., None]
xp.index_add({few}, 0, {to}, {a}) / 6; xp.index_add({few}, 0, {to}, {a}) / 6; xp.max({a}, axis=-2)
xp.einsum('...ijf,...jf->...if', {a}, {b}) / 9; xp.einsum('...ijf,...ijd->...jfd', {a}, {b}) / 9
""")
#: Integers, flags, NaN and other precisions, each on its way to a real and finite result.
OTHER_TYPES = [
    f"xp.astype({text}, {{a}}.dtype)"
    for text in _forms("""
xp.sum({a} > 0.0123, axis={axis}) / 9; xp.any({m} > 0.99, axis={axis}); xp.argmin({m}, axis={axis})
xp.all({m} < 0.99, axis={axis}, keepdims=True); xp.max(xp.astype(99 * {m}, 'int8'), axis={axis})
xp.min(xp.astype(9 + 9 * {m}, 'uint16'), axis={axis}); xp.sum({a}[{k}]) + xp.max({k}) / 99
{a}[{k}].T * (xp.min({k}) < {k}) / (1 + xp.abs(xp.sum({k}))); xp.astype(9 * {m}, 'int32') % 4 * {a}
xp.isnan(xp.max(xp.where({m} > 0.99, nan, {a}), axis={axis})); xp.abs(xp.exp(1j * {a}) + 2)
xp.isnan(xp.min(xp.where({m} > 0.99, nan, {a}))) + xp.sum({a}) / 99 + xp.min({a}) + xp.max({a})
xp.isinf(xp.sum(xp.where({m} > 0.99, inf, {a}), axis={axis})); xp.imag(xp.exp(1j * {a}) @ {w})
xp.astype({a}, 'float32') * xp.astype({b}, 'float64'); xp.sum(xp.astype({a}, 'float32'), axis=0)
xp.astype(3 * {m}, 'int64').T @ xp.astype(3 * {m}, 'int64') / 99; xp.real(xp.sum({a} * (1 + 2j)))
""")
]
