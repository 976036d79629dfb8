"""Find a fault in a program.

Eager mode in float64 is checked first, a value at a time: against NumPy on the same operands, or,
for a gradient, against differences of what it differentiates. Each mode must then agree with it to
a few hundred roundings. Only if one doesn't is the program's conditioning measured, by jiggling
every value and seed at the level of rounding, which also shows a kink or a tie. What is left is a
fault.
"""

import re
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import gradatim as gd
from gradatim.testing.differences import differentiate
from random_programs.modes import MODES, may_refuse
from random_programs.program import code_of, names_in, outputs_and_inputs
from random_programs.references import has_reference, reference_of
from random_programs.vocabulary import NAMES, leaves_of

_ROUNDINGS = 200
_JIGGLES = 6
_STEP = 2.0**-20
#: These hold a value and pass no derivative, so differences must keep them still.
_CUT = re.compile(
    r"\w+\.detach\(\)|(frozen|xp\.to_tensor|xp\.func\.stop_gradient)\(|.*retain_graph"
)
#: Gradients through these are not those of the values, or the values are too coarse to tell.
_NO_DIFFERENCES = re.compile(r"(hooked|cubed)\(\w+, 2\)|float32")


class Fault(NamedTuple):
    #: The mode, or "reference" or "differences".
    where: str
    #: The same for all programs that show the same fault.
    kind: str
    detail: str = ""

    def __str__(self):
        return f"{self.where}: {self.kind}. {self.detail}"


def _raised(where, error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    detail = "".join(traceback.format_exception(error, limit=-4))
    return Fault(where, f"{type(error).__name__} in {frame.name}", detail)


def _size(array):
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))


def _distance(found, expected):
    with np.errstate(all="ignore"):
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        gaps = np.where(same, 0, np.abs(np.subtract(found, expected, dtype=float)))
    return float(np.max(np.where(np.isnan(gaps), np.inf, gaps), initial=0))


class _Run:
    """An eager run in float64, a value at a time. `change` may replace each input and value."""

    def __init__(self, program, arrays, change=lambda name, value: value, only=None):
        self.scope, self.calls, self.change = NAMES | {"grad": self._grad}, {}, change
        for name, array in arrays.items():
            leaf = gd.to_tensor(array, stop_gradient=name not in program.trainable)
            self.scope[name] = change(name, leaf)
        for self._name, text in program.values.items():
            if only is None or self._name in only:
                self.scope[self._name] = change(self._name, eval(code_of(text), self.scope))

    def _grad(self, outputs, inputs, seeds=None, **options):
        found = gd.grad(outputs, inputs, seeds, **options)
        self.calls[self._name] = (seeds, found)
        return found

    def arrays(self, names):
        return [y if y is None else y.numpy() for y in leaves_of([self.scope[n] for n in names])]


class _ReseededRun(_Run):
    """`change` replaces each gradient's seeds too, which shows what cancels in a backward pass."""

    def _grad(self, outputs, inputs, seeds=None, **options):
        seeds = [self.change("seed", seed) for seed in seeds or map(gd.ones_like, outputs)]
        return super()._grad(outputs, inputs, seeds, **options)


class _Checker:
    def __init__(self, program):
        self.program = program
        wide = {"f": "float64", "c": "complex128"}
        self.arrays = {
            n: x.astype(wide.get(x.dtype.kind, x.dtype)) for n, x in program.arrays().items()
        }
        self.base = _Run(program, self.arrays)
        self.rng = np.random.default_rng(program.seed)
        self.coarse = "float32" in program.definition()
        self.values = self.arrays | {
            name: value.numpy()
            for name in program.values
            if isinstance(value := self.base.scope[name], gd.Tensor)
        }

    def _noise(self, shape):
        return self.rng.uniform(0.5, 1, shape) * self.rng.choice([-1, 1], shape)

    def _leeway(self, names, eps):
        """Return how far rounding can move each leaf of the named values."""

        def jiggled(name, value):
            if not isinstance(value, gd.Tensor) or value.dtype.kind != "f" or name[0] == "k":
                return value
            size = np.abs(value.numpy())
            return value + 4 * eps * self._noise(value.shape) * (size + np.max(size, initial=1))

        expected = self.base.arrays(names)
        runs = [
            _ReseededRun(self.program, self.arrays, jiggled).arrays(names) for _ in range(_JIGGLES)
        ]
        # What cancels exactly in one order of operations leaves a rounding in another.
        roundings = _ROUNDINGS
        if "cumsum" in self.program.definition():
            # A running sum is added in order, so its roundings can all lean one way.
            roundings += max(value.size for value in self.values.values()) / 4
        floor = roundings * eps * max(map(_size, self.values.values()))
        return [
            y if y is None else floor + 10 * max(_distance(run[i], y) for run in runs)
            for i, y in enumerate(expected)
        ]

    def against_reference(self, name, text):
        expected, found = reference_of(text, self.values), self.values[name]
        if found.shape != expected.shape:
            return Fault("reference", "shape", f"{name} has {found.shape}, not {expected.shape}.")
        gap, eps = _distance(found, expected), 1e-7 if self.coarse else 1e-13
        allowed = 1000 * eps * max(1, _size(expected))
        if gap > allowed and gap > allowed + self._leeway([name], eps)[0]:
            return Fault("reference", "value", f"{name} is off by {gap:.3g}.")
        return None

    def _has_differences(self, text, behind, inputs):
        texts = [self.program.values[name] for name in behind if name in self.program.values]
        if _NO_DIFFERENCES.search("\n".join(texts)) or "no_grad_vars" in text:
            return False
        # A gradient that passed through a value may have read it or have computed it again.
        passed = self.program.ancestors(inputs)
        lower = [t for t in texts if t.startswith("grad(")]
        computed = [name for name in inputs if name in self.program.values]
        return not (computed and lower and len(passed) > len(inputs)) or all(
            outputs_and_inputs(t)[1] == inputs == computed[:1] for t in lower
        )

    def against_differences(self, name, text):
        outputs, inputs = outputs_and_inputs(text)
        behind = self.program.ancestors(names_in(outputs))
        if not self._has_differences(text, behind, inputs):
            return None
        seeds, gradients = self.base.calls[name]
        steps = {x: self._noise(self.values[x].shape) for x in inputs}
        cuts = {n for n in behind if _CUT.match(self.program.values.get(n, ""))}

        def along(t):
            def moved(name, value):
                value = self.base.scope[name] if name in cuts else value
                return value + t * steps[name] if name in steps else value

            ys = eval(code_of(outputs), _Run(self.program, self.arrays, moved, behind).scope)
            weights = [seed.numpy() for seed in seeds] if seeds else [1] * len(ys)
            return np.concatenate(
                [np.ravel(w * y.numpy()) for w, y in zip(weights, ys, strict=True)]
            )

        pairs = zip(inputs, gradients, strict=True)
        terms = [g.numpy() * steps[x] for x, g in pairs if g is not None]
        found = sum(map(np.sum, terms))
        ahead, back = along(_STEP), along(-_STEP)
        norm = sum(np.sum(term**2) for term in terms) ** 0.5
        allowed = 1e-8 * (np.nan_to_num(norm) + np.linalg.norm(ahead) + 0.01)
        if abs(found - np.sum(ahead - back) / (2 * _STEP)) <= allowed:
            return None
        slopes, errors = differentiate(along, 1, np.finfo(float).eps)
        error = np.sum(errors)
        if not error < 1e-3 or abs(found - np.sum(slopes)) <= allowed + error:
            return None
        detail = f"{name} gives a slope of {found}, not {np.sum(slopes)} ± {error:.2g}."
        return Fault("differences", "value", detail)

    def in_mode(self, mode):
        program = self.program
        try:
            results = leaves_of(MODES[mode](program))
        except Exception as error:
            return None if may_refuse(mode, program, error) else _raised(mode, error)
        eps, leeway = float(np.finfo("float32" if self.coarse else program.dtype).eps), None
        pairs = zip(results, self.base.arrays(program.results), strict=True)
        for index, (found, expected) in enumerate(pairs):
            if found is None or expected is None:
                if found is not expected:
                    return Fault(mode, "None", f"Result {index} is {found}, not {expected}.")
                continue
            if (found.shape, found.dtype) != (expected.shape, program.dtype):
                return Fault(mode, "type", f"Result {index} is {found.dtype}{found.shape}.")
            gap, allowed = _distance(found, expected), _ROUNDINGS * eps * max(0.1, _size(expected))
            if gap > allowed:
                leeway = leeway or self._leeway(program.results, eps)
                if gap > allowed + leeway[index]:
                    detail = f"Result {index} is off by {gap:.3g} in {_size(expected):.3g}."
                    return Fault(mode, "value" if np.isfinite(gap) else "not finite", detail)
        return None

    def faults(self):
        for name, text in self.program.values.items():
            if text.startswith("grad("):
                yield self.against_differences(name, text)
            elif has_reference(text):
                yield self.against_reference(name, text)
        yield from map(self.in_mode, self.program.modes)


def fault_in(program):
    """Return the first fault that the program shows, or `None`."""
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*pairs every row")
        try:
            return next(filter(None, _Checker(program).faults()), None)
        except Exception as error:
            return _raised("eager", error)
