"""What the optimisers that take one gradient for each step share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from gradatim.core.context import eagerly, grad_enabled, no_grad, with_value
from gradatim.core.conversion import as_tensor, detach, to_tensor
from gradatim.core.dtypes import real_of
from gradatim.core.interrupts import completely
from gradatim.core.recorder import Stateful
from gradatim.core.tensor import Tensor
from gradatim.eager.grad import grad
from gradatim.ops.comparison import where
from gradatim.ops.creation import full, zeros, zeros_like
from gradatim.optim import clipping, saved
from gradatim.optim.groups import (
    Group,
    Hyperparameter,
    checked_settings,
    in_range,
    listed,
    named_parameters,
    new_scalar,
    read_scalar,
    write_scalar,
)
from gradatim.optim.parts import as_reals, from_reals
from gradatim.optim.peers import HasPeers, Peers
from gradatim.optim.schedules import Schedule

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]
State: TypeAlias = dict[str, Tensor]


class _Limit:
    """An attribute that is `None`, or a number that a compiled step reads on every call."""

    def __set_name__(self, owner: type, key: str) -> None:
        self._key = key

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        scalar = optimizer._limits.get(self._key)
        return None if scalar is None else read_scalar(scalar)

    def __set__(self, optimizer: Any, value: Any) -> None:
        name, limits = type(optimizer).__name__, optimizer._limits
        if value is None:
            limits.pop(self._key, None)
        elif self._key in limits:
            write_scalar(name, self._key, limits[self._key], value)
        else:
            limits[self._key] = new_scalar(name, self._key, value)


class _States(dict[Tensor, State]):
    """`optimizer.state`, by parameter. It has no `__set__`, so a subclass may reuse the name."""

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else _States(optimizer._by_parameter())

    def __setitem__(self, parameter: Tensor, state: State) -> None:
        # This dictionary is a copy, but its values are the optimiser's own.
        entries = dict(state)
        self[parameter].clear()
        self[parameter].update(entries)


class Optimizer(HasPeers, Stateful):
    """The base of optimisers that step each parameter from its gradient.

    A subclass passes its settings as `defaults`, with "lr" among them, and defines `update` and
    perhaps `initial_state`. It gets groups, schedules, clipping and checkpoints, and compiles.

    >>> class SignDescent(gd.optim.Optimizer):
    ...     def update(self, value, gradient, state, rate, group):
    ...         return value - rate * gd.sign(gradient)
    >>> w = gd.nn.Parameter([3.0, -2.0])
    >>> loss = SignDescent([w], {"lr": 0.5}).minimize(gd.sum(w**2))
    >>> w.tolist()
    [2.5, -1.5]
    """

    #: Names its saved state, which a subclass can load too.
    _kind: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls, "_kind"):
            cls._kind = cls.__name__

    lr = Hyperparameter()
    weight_decay = Hyperparameter()
    maximize = Hyperparameter()
    clip_norm = _Limit()
    clip_value = _Limit()
    state = _States()

    def __init__(
        self,
        params: Params,
        defaults: Mapping[str, Any],
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(defaults, Mapping) or "lr" not in defaults:
            raise TypeError(f"{name}: defaults must be a dict with the key 'lr', got {defaults!r}.")
        if schedule is not None and not callable(schedule):
            raise TypeError(f"{name}: schedule must be a function of the step, got {schedule!r}.")
        if any(option is not None for option in (schedule, clip_norm, clip_value)):
            self._require_update("a schedule or clipping")
        self.schedule = schedule
        self.params: list[Tensor] = []
        self._names: dict[Tensor, str | None] = {}
        self.param_groups: list[Group] = []
        self._defaults = checked_settings(name, defaults)
        self._states: list[State] = []
        self._limits: dict[str, Tensor] = {}
        # As an attribute of the instance, it is watched by compiled steps.
        self._peers = None
        self.clip_norm, self.clip_value = clip_norm, clip_value
        with eagerly():
            self._steps = zeros((), "float64")
        items: Any = params
        if isinstance(params, Iterable) and not isinstance(params, Tensor | set | frozenset):
            items = listed(params)
        grouped = isinstance(items, list) and items and isinstance(items[0], Mapping)
        for group in items if grouped else [{"params": items}]:
            self.add_param_group(group)

    def initial_state(self, parameter: Tensor, group: Group) -> State:
        """Return the tensors that `update` keeps for one parameter, by name."""
        return {}

    def update(
        self, value: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Group
    ) -> Tensor:
        """Return a parameter's next value, and replace the entries of `state` with theirs.

        `rate` is the group's "lr" times the schedule's factor, in float64. A complex parameter
        comes as real pairs along a last axis.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(value, gradient, state, rate, group)."
        )

    def _require_update(self, feature: str) -> None:
        """A subclass may define `step` instead, but that would silently go without `feature`."""
        if type(self).update is Optimizer.update:
            raise TypeError(f"{type(self).__name__} must define update, to be used with {feature}.")

    def _by_parameter(self) -> dict[Tensor, State]:
        return dict(zip(self.params, self._states, strict=True))

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a dict with "params", and with the settings in which they differ from the rest."""
        name = type(self).__name__
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f"{name}: each group must be a dict with the key 'params'.")
        settings = {**self._defaults, **param_group}
        names = named_parameters(name, settings.pop("params"))
        params = list(names)
        if unknown := [key for key in settings if key not in self._defaults]:
            raise ValueError(f"{name}: {unknown} are not among the settings {[*self._defaults]}.")
        if not set(self.params).isdisjoint(params):
            raise ValueError(f"{name}: a parameter is in two groups. Put it in one.")
        group = Group(name, params, settings)
        with eagerly():
            states = [self.initial_state(as_reals(p.detach()), group) for p in params]
            # Two entries may have been given one tensor, and each is written to.
            self._states += [{key: to_tensor(x) for key, x in state.items()} for state in states]
        self.params += params
        self._names |= names
        self.param_groups.append(group)

    @property
    def scheduled_lr(self) -> Any:
        """The first group's rate for the next step: `lr` times the schedule's factor."""
        return read_scalar(self._rates()[0])

    def _rates(self) -> list[Tensor]:
        rates = [group._lr for group in self.param_groups]
        factor = self._factor(self._steps)
        return rates if factor is None else [rate * factor for rate in rates]

    def _factor(self, steps: Tensor) -> Tensor | None:
        if self.schedule is None:
            return None
        factor = as_tensor(self.schedule(steps.detach()), "float64")
        if factor.shape:
            raise ValueError(f"schedule: it must return one number, got {factor._type}.")
        return factor

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a `.grad`. Return what `closure`, run first, gives."""
        result = with_value(grad_enabled, True, closure) if closure else None
        self._apply([parameter.grad for parameter in self.params], None)
        return result

    def minimize(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        """Differentiate `loss` for the parameters and update them. No `.grad` changes.

        Return the loss without its history: under `DataParallel`, its mean over the ranks. With
        `retain_graph`, another optimiser can minimise the same loss, at the values that made it.
        """
        if callable(loss):
            raise TypeError("minimize: expected the loss, got a function. Call it first.")
        free = [parameter for parameter in self.params if parameter.requires_grad]
        found = grad(loss, free, retain_graph=retain_graph, allow_unused=True) if free else []
        gradients = dict(zip(free, found, strict=True))
        if all(gradient is None for gradient in gradients.values()):
            raise ValueError(
                "minimize: the loss depends on none of this optimiser's parameters. Compute it "
                "from them, outside no_grad."
            )
        mean = self._apply([gradients.get(parameter) for parameter in self.params], loss)
        return (loss if mean is None else mean).detach()

    @no_grad
    def _apply(self, given: Sequence[Tensor | None], loss: Tensor | None) -> Tensor | None:
        """Take a step. Return the mean loss, if there are peers."""
        gradients = {
            p: as_reals(g) for p, g in zip(self.params, given, strict=True) if g is not None
        }
        mean, wanted = None, dict[Tensor, Tensor]()
        if self._peers:
            mean, gradients, wanted = self._exchange(self._peers, loss, gradients)
        gradients = dict(zip(gradients, self._clipped(list(gradients.values())), strict=True))
        states, writes = self._by_parameter(), [(self._steps, self._steps + 1)]
        for group, rate in zip(self.param_groups, self._rates(), strict=True):
            for parameter in filter(gradients.__contains__, group._params):
                state, gradient = states[parameter], gradients[parameter]
                for old, new in self._changes(parameter, gradient, state, rate, group):
                    writes.append((old, where(wanted[parameter], new, old) if wanted else new))
        # Nothing is written until all is computed, so an error leaves the model whole.
        completely(_write, writes)
        return mean

    def _changes(
        self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Group
    ) -> list[tuple[Tensor, Tensor]]:
        """Return the parameter and each entry of its state that changes, with its next value."""
        # `update` gets tensors of its own, so it may write to them, or keep one as state.
        value = detach(as_reals(parameter))
        following = {key: _own(x) for key, x in state.items()}
        before = {key: x._alias() for key, x in following.items()}
        result = self.update(value, _own(gradient), following, _own(rate), group)
        if following.keys() != state.keys():
            raise ValueError(
                f"{type(self).__name__}: update left the state {[*following]}, but initial_state "
                f"gave {[*state]}. Make every entry in initial_state."
            )
        changes = [(parameter, from_reals(self._fitting("its result", result, value), parameter))]
        for key, old in before.items():
            if self._fitting(key, following[key], old)._value is not old._value:
                changes.append((state[key], following[key]))
        return changes

    def _fitting(self, what: str, new: Any, old: Tensor) -> Tensor:
        if not isinstance(new, Tensor) or new._type.shape != old._type.shape:
            got = new._type if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(
                f"{type(self).__name__}: after update, {what} must be {old._type}, got {got}."
            )
        return new

    def _exchange(
        self, peers: Peers, loss: Tensor | None, own: Mapping[Tensor, Tensor]
    ) -> tuple[Tensor, dict[Tensor, Tensor], dict[Tensor, Tensor]]:
        """Return the mean loss, each mean gradient, and whether any process had that gradient."""
        params = [p for p in self.params if p.requires_grad or p in own]
        dtype = real_of(self.params[0].dtype)
        if loss is not None and loss.size != 1:
            raise ValueError(f"DataParallel: the loss must have one entry, got {loss._type}.")
        mean, *means = peers.averaged(
            [
                zeros((), dtype) if loss is None else loss,
                *[own[p] if p in own else zeros_like(as_reals(p)) for p in params],
                *[full((), p in own, dtype=dtype) for p in params],
            ]
        )
        shares = zip(params, means[len(params) :], strict=True)
        return mean, dict(zip(params, means, strict=False)), {p: s != 0 for p, s in shares}

    def _clipped(self, gradients: list[Tensor]) -> list[Tensor]:
        if (limit := self._limits.get("clip_value")) is not None:
            gradients = [clipping.clamped(gradient, limit) for gradient in gradients]
        if (limit := self._limits.get("clip_norm")) is not None:
            gradients = clipping.scaled_to(gradients, clipping.norm_of(gradients), limit)
        return gradients

    def clear_grad(self, set_to_none: bool = True) -> None:
        """Set `.grad` of each parameter to `None`, or else those that there are to zeros."""
        for parameter in self.params:
            if set_to_none:
                parameter.clear_grad()
            elif parameter.grad is not None:
                parameter.grad = zeros_like(parameter)

    zero_grad = clear_grad

    def state_dict(self) -> dict[str, Any]:
        """Return all that later steps depend on, but for the parameters and the schedule."""
        factor = self._factor(self._steps)
        return saved.heading(self._kind) | {
            "params": saved.identities(self._names),
            "steps": self._steps.detach(),
            "schedule": None if factor is None else factor.item(),
            "clip_norm": self.clip_norm,
            "clip_value": self.clip_value,
            "param_groups": [
                {**group, "params": len(group._params)} for group in self.param_groups
            ],
            "state": [{key: x.detach() for key, x in state.items()} for state in self._states],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a saved state, settings included. If any of it doesn't fit, nothing changes."""
        kind, state = self._kind, saved.upgraded(self._kind, state)
        ordered = saved.in_saved_order(kind, state.get("params"), self._names)
        by_parameter = self._by_parameter()
        states, groups = [by_parameter[p] for p in ordered], self._groups_of(ordered)
        layout = self.state_dict() | {"params": None, "state": states}
        # Version 1 kept nothing of the schedule.
        saved.check_layout(kind, {"schedule": None, **state}, layout)
        settings, start = [], 0
        for index, group in enumerate(groups):
            entries, size = dict(state["param_groups"][index]), len(group._params)
            if (count := entries.pop("params")) != size:
                raise saved.refusal(kind, f"group {index} has {count} parameters, not {size}")
            if set(ordered[start : (start := start + size)]) != set(group._params):
                raise saved.refusal(kind, f"group {index} has other parameters")
            settings.append(checked_settings("load_state_dict", entries))
        if "schedule" in state:
            self._check_schedule(state["schedule"], to_tensor(state["steps"], "float64"))
        limits = [state[key] for key in ("clip_norm", "clip_value")]
        limits = [x if x is None else in_range("load_state_dict", "a limit", x) for x in limits]
        pairs = [(self._steps, state["steps"])]
        for own, given in zip(states, state["state"], strict=True):
            pairs += [(own[key], given[key]) for key in own]
        writes = [(tensor, to_tensor(value, tensor.dtype)) for tensor, value in pairs]

        @no_grad
        def take() -> None:
            self.clip_norm, self.clip_value = limits
            for group, entries in zip(groups, settings, strict=True):
                # An equal value that is another object would make compiled steps trace again.
                changes = {key: x for key, x in entries.items() if x != group[key]}
                group["lr"] = changes.pop("lr", entries["lr"])
                group._settings.update(changes)
            _write(writes)

        completely(take)

    def _groups_of(self, ordered: Sequence[Tensor]) -> list[Group]:
        """Return the groups, in the order in which their parameters first come."""
        places = {parameter: place for place, parameter in enumerate(ordered)}
        return sorted(self.param_groups, key=lambda g: min(map(places.__getitem__, g._params)))

    def _check_schedule(self, given: Any, steps: Tensor) -> None:
        """Raise unless the schedule goes on from the `given` factor, with no jump in the rate."""
        factor = self._factor(steps)
        own = 1.0 if factor is None else factor.item()
        theirs = (
            1.0
            if given is None
            else in_range("load_state_dict", "schedule", given, least=-math.inf)
        )
        if (given is not None and factor is None) or not math.isclose(own, theirs, rel_tol=1e-9):
            had, has = (
                "no schedule" if source is None else f"a schedule whose factor is {value:.6g}"
                for source, value in ((given, theirs), (factor, own))
            )
            raise ValueError(
                f"load_state_dict: at step {steps.item():.0f} the saved {self._kind} had {had}, "
                f"and this one has {has}. Give the constructor the same schedule. To change it, "
                "set optimizer.schedule after loading."
            )


def _own(x: Tensor) -> Tensor:
    return x._local()._alias()


def _write(writes: Sequence[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in writes:
        tensor.copy_(value)
