"""One traced version of a function: when it serves a call, and how the call's values go in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradatim.backends.compiled import Compiled
from gradatim.core import dtypes
from gradatim.core.context import Setting, grad_enabled, recorder
from gradatim.core.tensor import Tensor, wrap
from gradatim.guards import stack
from gradatim.guards.entry import enter
from gradatim.guards.guard import Guard
from gradatim.guards.kinds import CONTAINERS
from gradatim.guards.places import APPENDED, CONTENTS, MISSING
from gradatim.guards.reads import Reads, Write
from gradatim.guards.sizes import SizeWatcher
from gradatim.guards.symbols import Symbols
from gradatim.guards.watcher import Watcher
from gradatim.ir import Graph, Node
from gradatim.ir.size_equations import carrier
from gradatim.ir.size_guards import SizeGuards
from gradatim.ir.sizes import guards_in_force
from gradatim.tracing.arguments import (
    ARRAYS,
    FLOATS,
    Copies,
    check_arrays,
    check_containers,
    parts_of,
)
from gradatim.tracing.cache_keys import grad_state_of
from gradatim.tracing.effects import Effects
from gradatim.tracing.executable import Executable
from gradatim.tracing.plans import Plans
from gradatim.tracing.recording import CallTrace
from gradatim.tracing.refusals import Refusal, Unseen, check_history, check_hooks
from gradatim.tracing.resident import on_device, settle
from gradatim.tracing.sizes import Binding, record_rules
from gradatim.tracing.templates import SIZES
from gradatim.tracing.views import Sharing


class Obstacle(NamedTuple):
    """Why a trace serves one call only, or makes itself out of date."""

    line: str
    reason: str
    remedy: str
    #: Whether later calls may well be free of it, as when state is made on first use.
    may_pass: bool


class TracedCall:
    """The trace of `function`, for all calls in which it would read what it read in this one.

    `nest` makes the arguments from their leaves. The function's writes to Python's objects are
    taken back once it has returned, and `run` makes them, as it does those to tensors.
    """

    #: `None` if the trace serves this one call only.
    guard: Guard | None
    obstacle: Obstacle | None

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        nest: Callable[[Sequence[Any]], Any],
        compile: Callable[[Graph], Compiled],
        plans: Plans,
        symbols: Symbols,
    ) -> None:
        self._name = name
        trace, watcher = CallTrace(name, symbols), SizeWatcher(symbols)
        reads = watcher.reads
        objects = [at for at, x in enumerate(leaves) if _is_object(x)]
        try:
            reads.locate_call(function, leaves, objects)
            with Setting(recorder, trace), Setting(guards_in_force, symbols):
                self._effects, copies, writes = self._record(trace, watcher, function, leaves, nest)
            symbols.restore()
            self._prepare(trace, watcher, copies, leaves, compile, plans)
        except BaseException as error:
            symbols.restore()
            reads.undo()
            if symbols.in_use and not isinstance(error, KeyboardInterrupt | SystemExit):
                reads.take_back()
            trace.release()
            if isinstance(error, Refusal) and watcher.unguardable:
                raise _cannot_rerun(error, watcher.unguardable) from None
            raise
        if self.guard and type(changed := self.guard(function, leaves)) is str:
            # It wrote to something in a way that can't be repeated, or another thread did.
            self.guard = None
            remedy = "Keep that in a tensor, and update it with += or copy_."
            self.obstacle = Obstacle(watcher.last_line, f"changes {changed}", remedy, True)
        elif self.obstacle and not self.obstacle.may_pass:
            self.obstacle = self.obstacle._replace(may_pass=any(map(_is_first_use, writes)))
        #: The line that writes to each place which the function also reads, by its label.
        self.advances = {w.label: w.line for w in writes if w.key is not APPENDED}

    def _record(
        self,
        trace: CallTrace,
        watcher: SizeWatcher,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        nest: Callable[[Sequence[Any]], Any],
    ) -> tuple[Effects, Copies, list[Write]]:
        stand_ins = [trace.stand_in(position, leaf) for position, leaf in enumerate(leaves)]
        copies = Copies(nest(stand_ins), stand_ins, leaves)
        default_dtype = dtypes.get_default_dtype()

        def work() -> Any:
            if not watcher.sees:
                raise Unseen(self._name, stack.READABLE)
            returned = enter(function, *copies.tree)
            if watcher.symbols.in_use:
                record_rules(trace.called)
            return returned

        try:
            returned = watcher.run(work)
        except ValueError:
            # An input looks unused when the path to it lies outside the trace.
            reached = [(c.step, c.tensor._step) for c in trace.captures if c.tensor is not None]
            check_history(self._name, [(b, a in trace.asked, a in trace.swept) for a, b in reached])
            raise
        if dtypes.get_default_dtype() != default_dtype:
            watcher.give_up("sets the default dtype")
        writes = watcher.reads.undo()
        check_hooks(trace)
        effects = Effects(trace, watcher, returned, [*writes, *copies.writes()], copies)
        if watcher.symbols.in_use:
            watcher.reads.pin_computed()
            # Comparing records a guard. A later backward pass treats these two sizes specially.
            for size in {size for result in effects.results for size in result.shape}:
                _ = size == 0, size == 1
        return effects, copies, writes

    def _prepare(
        self,
        trace: CallTrace,
        watcher: SizeWatcher,
        copies: Copies,
        leaves: Sequence[Any],
        compile: Callable[[Graph], Compiled],
        plans: Plans,
    ) -> None:
        """Lay out the inputs of the compiled code, and write the guard."""
        effects, reads = self._effects, watcher.reads
        captures = effects.captures
        self._sharing = Sharing(trace, captures)
        self._count = sum(capture.direct for capture in captures)
        self._tracked = [slot for slot, c in enumerate(captures) if c.step]
        self._grad_inputs = {s: c.grad_input for s, c in enumerate(captures) if c.grad_input}
        self._arguments = [(position, node.dtype) for position, node in trace.arguments]

        self.obstacle = _obstacle(watcher, effects)
        reusable = watcher.is_sure() and not self.obstacle
        refilled = [h for h in trace.arrays if reusable and reads.is_refillable(h.array)]
        if not all(held.unchanged() for held in refilled):
            reusable, refilled = False, []
        live = set(refilled)
        fixed = [held for held in trace.arrays if held not in live]
        self._fixed = [held.snapshot for held in fixed]
        self._suppliers = [
            trace.drawn[node].copy if node in trace.drawn else supply
            for node, supply in trace.suppliers.items()
        ]
        #: The objects that this call has found, as the guard gives them for a later one.
        self.found = effects.found
        self._refilled = [(len(self.found) + i, h.input.dtype) for i, h in enumerate(refilled)]
        self.found += [held.array for held in refilled]
        #: `None` unless its sizes are symbols.
        self.binding = self._bind(trace, watcher, leaves) if watcher.symbols.in_use else None

        inputs: list[Node] = [
            *[capture.input for capture in captures],
            *[node for _, node in trace.arguments],
            *[held.input for held in (*refilled, *fixed)],
            *self._grad_inputs.values(),
            *trace.suppliers,
            *(self.binding.carriers if self.binding else ()),
        ]
        leaf_steps = [c.step for c in captures if c.step]
        self.executable = Executable(
            trace, inputs, effects.results, leaf_steps, compile, plans=plans
        )

        if self.binding and self.executable.runs_python:
            raise watcher.symbols.fail()

        steps = [(c.step, c.tensor._step) for c in captures if c.tensor is not None]
        #: For each tensor, whether the function asks for its gradient, and whether by `backward`.
        self._asked = [(local in trace.asked, local in trace.swept) for local, _ in steps]
        self._may_leave = bool(trace.asked) and any(step.rule for _, step in steps if step)
        self._may_alias = copies.has_containers and effects.stores
        self._others = len(self.found)
        if self._may_alias or effects.array_writes:
            self.found += [
                x for x in reads.objects if issubclass(type(x), (*CONTAINERS, np.ndarray))
            ]
        #: Whether a run adds to a `.grad`, which other threads may be doing too.
        self.accumulates = bool(effects.accumulated)
        #: Whether `check` can raise.
        self.may_refuse = self._may_leave or self._may_alias or bool(effects.array_writes)
        self._unguardable = watcher.unguardable
        self._condition = trace.condition()
        #: Whether it holds copies of arrays, so that few like it should be kept.
        self.bulky = bool(fixed) or reads.holds_arrays()
        self.guard = self._write_guard(reads, copies) if reusable else None
        if self.binding:
            self.found.append(self.binding.values(self.found, leaves))
        effects.forget()
        if not self.executable.differentiable:
            trace.release()
        elif self.executable.runs_python:
            trace.forget_arrays()
        else:
            trace.forget()

    def _bind(self, trace: CallTrace, watcher: SizeWatcher, leaves: Sequence[Any]) -> Binding:
        symbols, reads, start = watcher.symbols, watcher.reads, len(self.found)
        # A new object that it keeps may hold a symbol, and a view from outside has a fixed path.
        if symbols.failure or self.obstacle or not watcher.is_sure() or self._sharing.links:
            raise symbols.fail()
        self.found += [reads.objects[slot] for slot in reads.shapes]
        places = slice(start, len(self.found))
        return Binding(symbols, leaves, trace.shapes, places, list(reads.shapes.values()))

    def _write_guard(self, reads: Reads, copies: Copies) -> Guard:
        for capture in self._effects.captures[: self._count]:
            tensor: Any = capture.tensor
            step = tensor._step
            if step is None:
                state = "{0}._step is None is {0}._home"
            elif step.rule is None and not step.noted().hooks:
                state = "(t := {0}._step).rule is None and not t.notes.hooks"
            else:
                state = "{1}({0}) == {2}"
            label = "stop_gradient or the hooks of a tensor that it reaches"
            reads.require(tensor, state, label, grad_state_of, grad_state_of(tensor))
            if capture.had_grad is not None:
                condition = "({0}._grad is not None) is {1}"
                reads.require(tensor, condition, "whether a tensor has a .grad", capture.had_grad)
            if self._sharing.writes and not self._sharing.may_change:
                reads.require(tensor, "{0}._view is None", _VIEWS)
        if self.executable.runs_python:
            # A later backward pass runs code that has closed over these very objects.
            reads.pin_all(but=[x for x in copies.parts if isinstance(x, Tensor)])
        return reads.guard(self.found)

    def match(self, function: Any, leaves: Sequence[Any]) -> list[Any] | str:
        """Return the objects that a call with these leaves needs, or else what has changed."""
        found: list[Any] | str = self.guard(function, leaves)  # type: ignore[misc]
        if type(found) is list:
            if self._condition and not self._condition(leaves):
                return "a float argument that Python looks at"
            if self._sharing.may_change and not self._sharing.holds(found[: self._count]):
                return _VIEWS
            if self.binding:
                if (sizes := self.binding.values(found, leaves)) is None:
                    return "a size that its Python needs as a number"
                found.append(sizes)
        return found

    def _tensors(self, found: list[Any]) -> list[Tensor]:
        """Return the tensor in each slot."""
        tensors = found[: self._count]
        return self._sharing.with_bases(tensors) if self._sharing.links else tensors

    def check(self, found: list[Any], leaves: Sequence[Any], arguments: Any) -> None:
        """Raise `Refusal` if this call needs more than the trace has."""
        effects, others = self._effects, found[self._others :]
        try:
            if self._may_leave:
                pairs = zip(self._tensors(found), self._asked, strict=True)
                check_history(self._name, [(tensor._step, *asked) for tensor, asked in pairs])
            if self._may_alias:
                parts = parts_of(arguments)
                own = [part for part in parts if not any(part is leaf for leaf in leaves)]
                check_containers(self._name, effects.written(found, parts), [*own, *others])
            check_arrays(self._name, effects.array_writes, [*leaves, *others])
        except Refusal as refusal:
            if self._unguardable:
                raise _cannot_rerun(refusal, self._unguardable) from None
            raise

    def first_arguments(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """Return what the compiled code takes in the call that was traced."""
        return self.executable.arguments(
            self._values(self._tensors(self.found), self.found, leaves)
        )

    def _values(self, tensors: list[Tensor], found: list[Any], leaves: Sequence[Any]) -> list[Any]:
        """Return the value of each input of the compiled code, for these arguments."""
        executable = self.executable
        resident = executable.compiled.resident
        if resident:
            values: list[Any] = [on_device(tensor, resident.hold) for tensor in tensors]
        else:
            values = [tensor._value for tensor in tensors]
        taped = executable.differentiable and grad_enabled.get()
        # What is saved for a backward step must not change with the user's arrays.
        convert: Any = np.array if taped else np.asarray
        for position, dtype in self._arguments:
            values.append(convert(leaves[position], dtype))
        for position, dtype in self._refilled:
            values.append(convert(found[position], dtype))
        values += self._fixed
        for slot in self._grad_inputs:
            grad: Any = tensors[slot]._grad
            values.append(on_device(grad, resident.hold) if resident else grad._value)
        if self.binding:
            values += [SizeGuards(found[SIZES]).run(supply) for supply in self._suppliers]
            return values + [carrier(found[SIZES][symbol]) for symbol in self.binding.free]
        for supply in self._suppliers:
            values.append(supply())
        return values

    def finds_its_grads(self, found: list[Any]) -> bool:
        """Whether each `.grad` that a run adds to is still there, or still missing."""
        tensors = self._tensors(found)
        return all((tensors[at]._grad is not None) is had for at, had in self._effects.accumulated)

    def run(self, found: list[Any], leaves: Sequence[Any], arguments: Any) -> Any:
        """Return what the function returns for these arguments, and make its writes."""
        executable, effects, tensors = self.executable, self._effects, self._tensors(found)
        resident, values = executable.compiled.resident, self._values(tensors, found, leaves)
        arrays = executable.start(values)

        tracks = executable.has_history and grad_enabled.get()
        parents = [tensors[slot]._step for slot in self._tracked] if tracks else None
        results = {}
        for index in effects.wrapped:
            array = arrays[index]
            if parents or self.binding:
                results[index] = executable.result(index, array, values, parents or ())
            else:
                results[index] = wrap(array, executable.types[index])
            if resident:
                settle(results[index], array)
        return effects.finish(results, tensors, found, leaves, arguments, arrays, bool(resident))


_VIEWS = "which of its tensors are views, and of what"


def _is_object(leaf: Any) -> bool:
    """Whether the guard must look at this leaf of the arguments, as the signature doesn't."""
    return not isinstance(leaf, (*ARRAYS, *FLOATS)) and type(leaf) not in (int, bool, str)


def _obstacle(watcher: Watcher, effects: Effects) -> Obstacle | None:
    if watcher.unguardable:
        remedy = "Do that outside and pass the result as an argument, or draw with gd.random."
        return Obstacle(*watcher.unguardable, remedy, False)
    if effects.unrepeatable:
        remedy = "Use lists, tuples, dicts or dataclasses, each in one place."
        return Obstacle(*effects.unrepeatable, remedy, True)
    return None


def _is_first_use(write: Write) -> bool:
    empty = write.before is MISSING or write.before is None or write.before is False
    return empty or (write.key is CONTENTS and not write.before)


def _cannot_rerun(refusal: Refusal, unguardable: tuple[str, str]) -> RuntimeError:
    line, reason = unguardable
    return RuntimeError(
        f"{refusal} It can't be run again without compiling: at {line} it {reason}."
    )
