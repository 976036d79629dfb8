"""The kinds of random program. Most are small, since compiling them is what takes the time."""

import functools
import warnings

from random_programs import forms
from random_programs.builder import HIGHEST_ORDER, Broken, Builder
from random_programs.entries import call_of_an_entry
from random_programs.modes import NATIVE, STATIC
from random_programs.vocabulary import CASES

_KEEPING = "create_graph=True, allow_unused=True"
_LAST = "retain_graph=True, allow_unused=True"
_DATA_DEPENDENT = [repr(case.source) for case in CASES if case.data_dependent]


def _near_a_multiple(pick):
    return pick.choice([8, 16, 32, 32, 64, 128]) * pick.randint(1, 3) + pick.choice([-1, 0, 1, 3])


def _add_gradient(builder, variables):
    pick = builder.pick

    def call(fields):
        outputs, seeds = (text.format_map(fields) for text in pick.choice(forms.OUTPUTS))
        inputs = list(dict.fromkeys(pick.choices(variables, k=pick.choice([1, 1, 2]))))
        options = pick.choice(
            [*[_KEEPING] * 14, _LAST, f"{_KEEPING}, no_grad_vars=[{fields['b']}]"]
        )
        if any(builder.scope[name].stop_gradient for name in (*inputs, fields["a"], fields["b"])):
            raise ValueError("It has no gradient.")
        if "no_grad_vars" in options and fields["b"] in inputs:
            raise ValueError("It can't be both wanted and cut.")
        return f"grad({outputs}, [{', '.join(inputs)}], {seeds}, {options})[-1]"

    builder.add(call)


def _finished(builder, terms):
    """Sum some values into a loss, and ask for its gradients. Return the names of the results."""
    pick, last = builder.pick, builder.last
    scalars = [name for term in terms if (name := builder.add(forms.TERMS, term))]
    if scalars and pick.random() < 0.25:
        scalars.append(builder.add(["xp.log(0.01 + xp.abs({a}))"], scalars[-1]) or scalars[-1])
    for _ in range(len(scalars) and len(scalars) - pick.choice([0, 1, 1])):
        scalars.append(builder.add(forms.LOSSES, scalars[-1], scalars) or scalars[-1])
    if not scalars or builder.scope[scalars[-1]].stop_gradient:
        return [last, *scalars]
    used = builder.program(scalars[-1:], ()).trainable
    weights = [name for name in used if name[0] != "x" or pick.random() < 0.2] or used
    name = f"v{len(builder.values)}"
    builder.values[name] = f"grad([{scalars[-1]}], [{', '.join(weights)}], None, {_LAST})"
    return [*pick.choice([[], [last], [last]]), scalars[-1], name]


def _assorted(builder, entries):
    pick = builder.pick
    rows = pick.choice([0, 1, 2, 3, 3, 3, 5, 5, 7, 9, *([] if entries else [19, 33, 37])])
    t = builder.points((rows, 1), pick.random() < 0.8)
    x = builder.points((rows, pick.choice([1, 2, 2, 2, 3, 3, 3] * 4 + [0])))
    variables, mixing = [x, x, x, t], pick.choice([0, 0, 0.2])
    for level in range(pick.choice([1, 1, 1, 2, 2, 2, 3, HIGHEST_ORDER])):
        for step in range(pick.randint(0, 2) if level else pick.randint(1, 3)):
            draw = pick.random()
            if entries and (draw < 0.1 or level == step == 0):
                builder.add(functools.partial(call_of_an_entry, builder), builder.last)
            elif 0.85 < draw < 0.93:
                builder.add(forms.OTHER_TYPES, builder.last)
            elif draw > 0.93 and builder.arrays[builder.last].size <= 27:
                builder.add(forms.TRANSFORMS, builder.last)
            else:
                choices = forms.MIXING if pick.random() < mixing else forms.ROW_WISE
                builder.add(choices, builder.last if pick.random() < 0.7 else None)
        if pick.random() < 0.2:
            variables.append(pick.choice(list(builder.orders)))
        _add_gradient(builder, variables)
    if pick.random() < 0.5:
        builder.add(forms.ROW_WISE, builder.last)
    return _finished(builder, list(builder.orders)[-pick.choice([1, 1, 2]) :])


def _tiny(builder):
    """One or two operations, and gradients of them. Few shapes, so that kernels come again."""
    pick = builder.pick
    x = builder.points(pick.choice([(3, 2)] * 6 + [(5, 3), (1, 2), (2, 1), (0, 2), (19, 2)]))
    kinds = [forms.ROW_WISE] * 2 + [forms.MIXING, functools.partial(call_of_an_entry, builder)]
    for kind in pick.sample(kinds, pick.choice([1, 2, 2])):
        builder.add(kind, builder.last)
    for _ in range(pick.choice([1, 1, 1, 2, 2, 3])):
        _add_gradient(builder, [x])
    return [builder.last]


def _network(builder):
    """Return the inputs of a small network, and its output."""
    pick = builder.pick
    rows = _near_a_multiple(pick) if pick.random() < 0.8 else pick.randint(1, 1500)
    dimensions, builder.most_entries = pick.randint(1, 3), 100_000
    if pick.random() < 0.3:
        xs = [builder.points((rows, 1)) for _ in range(dimensions)]
        builder.add([f"xp.concat([{', '.join(xs)}], axis=1)"])
    else:
        xs = [builder.points((rows, dimensions))]
    builder.widths = [pick.choice([2, 3, 4, 5, 7, 8, 13, 16, 17, 20, 32, 47, 48, 49, 64, 67])]
    for _ in range(pick.choice([1, 1, 2, 2, 3])):
        builder.add(["{a} @ {w} + {bias}", "{a} @ {wt}.T + {bias}", "{a} @ {w}"], builder.last)
        builder.add(forms.ACTIVATIONS, builder.last)
        if pick.random() < 0.25:
            builder.add(forms.ROW_WISE if pick.random() < 0.85 else forms.MIXING, builder.last)
    builder.widths = [1, 1, 2, 3]
    builder.add(["{a} @ {w} + {bias}", "{a} @ {wt}.T"], builder.last)
    if pick.random() < 0.2:
        builder.add(["{a} * (1 - {b}[:, :1] ** 2) + xp.sin({b}[:, -1:])"], builder.last, xs)
    return xs, builder.last


def _physics(builder):
    pick = builder.pick
    xs, u = _network(builder)
    fields = [u]
    if builder.arrays[u].ndim == 0 or builder.scope[u].stop_gradient:
        return _finished(builder, fields)
    for _ in range(pick.choice([0, 1, 1, 2, 2, 3, 3, 4, 5])):
        of = pick.choice([fields[-1], fields[-1], pick.choice(fields)])
        if builder.scope[of].stop_gradient:
            continue
        outputs = ["{a}[:, {i}]", "{a}[:, {i}]", "{a}[:, {i}].sum()", "{a}[:, :1]", "{a}"]
        calls = [f"grad([{y}], [{pick.choice(xs)}], None, {_KEEPING})[0]" for y in outputs]
        fields.append(builder.add(calls, of) or of)
        if pick.random() < 0.4:
            fields.append(builder.add(forms.RESIDUALS, fields[-1], fields) or of)
    for _ in range(pick.randint(0, 2)):
        fields.append(builder.add(forms.RESIDUALS, fields[-1], fields) or u)
    return _finished(builder, [*pick.choices([u, *fields], k=pick.randint(0, 2)), fields[-1]])


def _large(builder):
    pick = builder.pick
    few, some = pick.randint(1, 20), _near_a_multiple(pick)
    lines, length = pick.choice([63, 64, 65, 67, 100]), pick.choice([511, 512, 513, 520, 700])
    shapes = [(lines, length)] * 3 + [(length, lines), (some, _near_a_multiple(pick)), (some, few)]
    shapes += [(few, 4099), (5003, few), (few, some, 5), (2, lines // 2, length), (20011,)]
    shape = pick.choice(shapes)
    builder.widths, builder.most_entries = [few, pick.choice([47, 48, 50, 64, 97, 130])], 150_000
    x = builder.points(shape)
    for _ in range(pick.randint(1, 4)):
        builder.add(forms.MATRICES if pick.random() < 0.75 else forms.OTHER_TYPES, builder.last)
    if pick.random() < 0.2:
        _add_gradient(builder, [x])
    return [builder.last] if pick.random() < 0.3 else _finished(builder, [builder.last])


def _particles(builder):
    """A force field: layers on pairs or edges, summed for each particle, once or twice."""
    pick = builder.pick
    systems = pick.choice([(), (), (1,), (2,), (3,), (5,), (13,), (33,)])
    count = pick.choice([2, 3, 6, 7, 9, 12] if systems else [3, 7, 12, 17, 33, 70])
    builder.widths = [pick.choice([1, 2, 3, 4, 5, 8, 13, 16, 17, 33, 49]), pick.choice([3, 16])]
    builder.most_entries = 100_000
    x = builder.points((*systems, count, 3))
    for _ in range(pick.choice([1, 1, 2])):
        for choices in (forms.SPREADING, forms.LAYERS, *[forms.ON_PAIRS] * pick.randint(0, 3)):
            builder.add(choices, builder.last)
        builder.add(forms.GATHERING, builder.last)
        builder.add(forms.LAYERS + forms.ACTIVATIONS[:3], builder.last)
    if pick.random() < 0.8 and not builder.scope[builder.last].stop_gradient:
        builder.add([f"grad([{{a}}.sum()], [{x}], None, {_KEEPING})[0]"], builder.last)
    return _finished(builder, [builder.last])


KINDS = {
    "tiny": _tiny,
    "assorted": functools.partial(_assorted, entries=False),
    "table": functools.partial(_assorted, entries=True),
    "physics": _physics,
    "large": _large,
    "particles": _particles,
}
_SHARES = [168, 14, 10, 5, 1, 2]


def generated(seed, kind=None):
    """Return the program of this seed, of one of the `KINDS`."""
    builder = Builder(seed)
    pick = builder.pick
    (usual,) = pick.choices(list(KINDS), _SHARES)
    modes = ["eager"] * (builder.dtype != "float64")
    modes += [pick.choice(["numpy"] * 7 + ["from outside"]), pick.choice(STATIC)]
    kind = kind or usual
    modes.append(
        pick.choice(NATIVE + (["native, unoptimised"] * 15 if kind == "tiny" else ["native"] * 3))
    )
    if seed % 4 == 0:
        modes.append("changing sizes" if seed % 32 else "changing sizes, native")
    with warnings.catch_warnings(action="ignore"):
        try:
            results = KINDS[kind](builder)
        except Broken:
            results = list(builder.values)[-1:]
    texts = "".join(builder.values.values())
    traces = not any(source in texts for source in _DATA_DEPENDENT)
    return builder.program(results, modes if traces else ["eager"])
