"""Grow a program a value at a time, running it as it grows, so that each value fits the others."""

import random

import numpy as np

import gradatim as gd
from random_programs import forms
from random_programs.program import Program, code_of, drawn, names_in, outputs_and_inputs
from random_programs.references import has_reference, reference_of
from random_programs.vocabulary import NAMES

HIGHEST_ORDER = 4
_LARGEST_VALUE = 1e3


class Broken(Exception):
    """The library raised on the last value, which NumPy accepts. The checks will say more."""


class _Fields(dict):
    """The fields of forms.py, each drawn when a form first asks for it."""

    def __init__(self, builder, a, b):
        super().__init__(a=a, b=b)
        self._builder = builder

    def __missing__(self, field):
        self[field] = self._drawn(field, self._builder, self._builder.pick)
        return self[field]

    def _drawn(self, field, builder, pick):
        shape = builder.arrays[self["a"]].shape
        match field:
            case "act":
                return f"({pick.choice(forms.ACTIVATIONS).format_map(self)})"
            case "w" | "wt":
                sizes = (shape[-1], self["width"])
                return builder.parameter("w", sizes if field == "w" else sizes[::-1])
            case "ws":
                count = shape[0] if len(shape) == 3 else pick.randint(2, 4)
                return builder.parameter("w", (count, shape[-1], self["width"]))
            case "w3":
                return builder.parameter("w", (shape[-2], self["width"], shape[-1]))
            case "e":
                return builder.indices(shape[0], (6 * shape[0] + 3,))
            case "to":
                return builder.indices(max(1, shape[0] // 6), shape[:1])
            case "few":
                return builder.parameter("m", (max(1, shape[0] // 6), *shape[1:]))
            case "width":
                return pick.choice(builder.widths)
            case "bias":
                return builder.parameter("c", (self["width"],))
            case "c" | "s" | "m":
                return builder.parameter(field, {"c": shape[-1:], "s": (), "m": shape}[field])
            case "i":
                return pick.randrange(shape[-1])
            case "j" | "k":
                size = shape[-1 if field == "j" else 0]
                return builder.indices(size, (pick.choice([1, 3, size, size + 5]),))
            case "r":
                cut, other = pick.choice(builder.cuts) * shape[0] // 16, pick.randint(0, shape[0])
                usual = [f":{cut}", f"{cut}:"] * 4
                return pick.choice([*usual, f"{other}:", "::2", f"{cut}::-1", f"1:{other}:3"])
            case "n":
                return pick.randint(1, HIGHEST_ORDER)
            case "axis":
                return pick.randrange(len(shape))


class Builder:
    def __init__(self, seed):
        self.seed, self.pick = seed, random.Random(seed)
        self.dtype = self.pick.choice(["float64", "float64", "float64", "float32"])
        self.widths, self.most_entries = [1, 2, 3], 2000
        #: Where ranges of rows end, in sixteenths.
        self.cuts = [self.pick.randint(1, 15) for _ in range(2)]
        self.inputs, self.trainable, self.values = {}, [], {}
        self.arrays, self.scope = {}, dict(NAMES)
        #: The names that forms may read, each with the order of the derivatives in it.
        self.orders = {}

    def input(self, letter, source, trainable):
        name = f"{letter}{len(self.inputs)}"
        self.inputs[name] = source.replace("NAME", repr(name))
        self.arrays[name] = drawn(self.inputs[name], self.seed, "float64")
        self.scope[name] = gd.to_tensor(self.arrays[name], stop_gradient=not trainable)
        self.trainable += [name] * trainable
        return name

    def points(self, shape, trainable=True):
        name = self.input("x", f"draw.reals(NAME, {shape})", trainable)
        self.orders[name] = 0
        return name

    def parameter(self, letter, shape):
        """Return a new input of this shape, or share one."""
        known = [n for n in self.inputs if n[0] == letter and self.arrays[n].shape == shape]
        if known and self.pick.random() < 0.3:
            return self.pick.choice(known)
        source = f"draw.{'weights' if letter == 'w' else 'reals'}(NAME, {shape})"
        return self.input(letter, source, self.pick.random() < (0.4 if letter == "m" else 0.85))

    def indices(self, size, shape):
        if not size:
            raise IndexError("There is nothing to pick.")
        return self.input("k", f"draw.indices(NAME, {size}, {shape})", False)

    @property
    def last(self):
        return next(reversed(self.orders))

    def add(self, choices, a=None, among=None):
        """Append one of the forms, or of what a function makes of the fields. Return its name."""
        for _ in range(20):
            names = among or list(self.orders)
            fields = _Fields(self, a or self.pick.choice(names[-2:]), self.pick.choice(names))
            try:
                text = choices(fields) if callable(choices) else self.pick.choice(choices)
                text = text if callable(choices) else text.format_map(fields)
                # NumPy lets a scalar have an axis, which the Array API doesn't.
                if "axis=" in text and not self.arrays[fields["a"]].ndim:
                    continue
                if text.startswith("grad("):
                    reference_of(f"len({outputs_and_inputs(text)[0]})", self.arrays)
                fits = not has_reference(text) or self._fits(reference_of(text, self.arrays))
            except (ValueError, IndexError, TypeError):
                continue
            if fits and (name := self._appended(text)):
                return name
        return None

    def _fits(self, array):
        small = array.ndim <= 4 and array.size <= self.most_entries
        return small and bool(np.all(np.abs(array) < _LARGEST_VALUE))

    def _appended(self, text):
        name, is_gradient = f"v{len(self.values)}", text.startswith("grad(")
        order = is_gradient + max(self.orders.get(read, 0) for read in names_in(text))
        if order > HIGHEST_ORDER:
            return None
        try:
            value = eval(code_of(text), self.scope)
        except Exception:
            self.values[name] = text
            raise Broken from None
        # Eager mode may give back the very operand, which then has two names.
        if value is None or any(value is self.scope[read] for read in names_in(text)):
            return None
        array = value.numpy()
        if is_gradient and not np.all(np.isfinite(array)):
            self.values[name] = text
            raise Broken
        if not self._fits(array):
            return None
        self.values[name], self.orders[name] = text, order
        self.scope[name], self.arrays[name] = value, array
        return name

    def program(self, results, modes):
        parts = self.inputs, tuple(self.trainable), self.values
        return Program(self.seed, self.dtype, *parts, tuple(results), tuple(modes)).pruned()
