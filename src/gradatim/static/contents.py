"""What a static program holds, as the library sees it."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradatim.core.tensor import Tensor
from gradatim.ir import Graph, Node
from gradatim.static.recording import ProgramTrace
from gradatim.static.spelling import Spelling


@dataclass(eq=False)
class Contents:
    """The operations that were recorded, and how they are spelled now."""

    recording: ProgramTrace = field(default_factory=ProgramTrace)
    #: It lacks what has been recorded since `spelled` was last called.
    spelling: Spelling = field(default_factory=Spelling)
    #: The variable that `data` returned for each feed.
    declared: dict[Node, Tensor] = field(default_factory=dict)

    def spelled(self) -> Spelling:
        """Return the spelling, with a form for every recorded value."""
        self.spelling = self.spelling.covering(self.recording.values)
        return self.spelling

    def input_names(self) -> dict[Node, str]:
        recording = self.recording
        names = {node: name for name, node in recording.feeds.items()}
        names.update((node, f"param{i}") for i, node in enumerate(recording.parameters()))
        names.update((node, f"random{i}") for i, node in enumerate(recording.suppliers))
        return names

    def updates(self) -> list[tuple[Node, Node]]:
        """Return the input of each parameter that a run writes to, and its new value's form."""
        forms = self.spelled().forms
        return [(old, forms[new]) for _, old, new in self.recording.updates()]

    def graph(self) -> Graph:
        """Return the program as it is spelled now. Every value that it defines is an output."""
        forms = self.spelled().forms
        kept = [forms[node] for node in self.recording.kept()] + [new for _, new in self.updates()]
        return Graph(tuple(self.input_names()), tuple(dict.fromkeys(kept)))
