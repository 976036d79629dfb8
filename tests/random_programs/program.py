"""A program as text: named inputs, one expression for each value, and the names of its results."""

import functools
import re
from dataclasses import dataclass, replace

from random_programs.vocabulary import NAMES, Draws

_NAME = re.compile(r"\b[a-z]\d+\b")


@functools.lru_cache(maxsize=1024)
def code_of(text):
    return compile(text, "<random program>", "eval")


def names_in(text):
    """Return the inputs and values that an expression reads. Each is a letter and a number."""
    return _NAME.findall(re.sub(r"'.*?'|\".*?\"", "", text))


def outputs_and_inputs(text):
    """Return the source of the outputs in a call of `grad`, and the names of its inputs."""
    outputs, inputs = re.match(r"grad\((\[.*?\]), (\[[\w, ]*\]),", text).groups()
    return outputs, names_in(inputs)


def drawn(text, seed, dtype):
    return eval(code_of(text), {**NAMES, "draw": Draws(seed, dtype)})


@dataclass(frozen=True)
class Program:
    seed: int
    dtype: str
    #: Each input's source, over `draw`.
    inputs: dict
    #: The inputs that have gradients.
    trainable: tuple
    #: Each value's source, in order.
    values: dict
    results: tuple
    #: The names of the modes to run it in.
    modes: tuple

    def arrays(self):
        return {name: drawn(text, self.seed, self.dtype) for name, text in self.inputs.items()}

    def ancestors(self, names):
        """Return `names` and all that they are computed from."""
        found = set(names)
        for name, text in reversed(self.values.items()):
            if name in found:
                found.update(names_in(text))
        return found

    def pruned(self):
        """Return the program without what its results don't need."""
        needed = self.ancestors(self.results)
        return replace(
            self,
            inputs={name: text for name, text in self.inputs.items() if name in needed},
            trainable=tuple(name for name in self.trainable if name in needed),
            values={name: text for name, text in self.values.items() if name in needed},
        )

    def definition(self):
        lines = [
            f"def program({', '.join(self.inputs)}):",
            *[f"{name} = xp.to_tensor({name}, stop_gradient=False)" for name in self.trainable],
            *[f"{name} = {text}" for name, text in self.values.items()],
            f"return [{', '.join(self.results)}]",
        ]
        return "\n    ".join(lines)

    def function(self, **names):
        scope = NAMES | names
        exec(self.definition(), scope)
        return scope["program"]

    def __str__(self):
        lines = [
            "from random_programs.vocabulary import NAMES",
            "globals().update(NAMES)",
            self.definition(),
            f"draw = Draws({self.seed}, {self.dtype!r})",
            f"inputs = [{', '.join(self.inputs.values())}]",
            f"print(program(*map(xp.to_tensor, inputs)))  # and: {', '.join(self.modes)}",
        ]
        return "\n".join(lines)
