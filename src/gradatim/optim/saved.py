"""Check a state that an optimiser is asked to take, before any of it is taken."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradatim.core.tensor import Tensor
from gradatim.ir import Array

_VERSION = 2
_MOST_PROBLEMS = 8


def heading(kind: str) -> dict[str, Any]:
    """Return the entries that say whose state this is, and in which layout."""
    return {"optimizer": kind, "version": _VERSION}


def refusal(kind: str, *problems: str) -> ValueError:
    shown = [*problems[:_MOST_PROBLEMS]]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    return ValueError(f"load_state_dict: this is not the state of this {kind}: {'; '.join(shown)}.")


def upgraded(kind: str, state: Any) -> dict[str, Any]:
    """Return a state that this kind of optimiser saved, in the present layout."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: expected a dict, got {type(state).__name__}.")
    found, version = state.get("optimizer"), state.get("version")
    if not isinstance(found, str) or not isinstance(version, int):
        raise refusal(kind, f"it has the keys {list(state)}. Pass what state_dict() returned")
    if found != kind:
        raise refusal(kind, f"it was saved by {found}")
    if version > _VERSION:
        raise ValueError(
            f"load_state_dict: this state has version {version}, which is newer than this "
            f"library's {_VERSION}. Upgrade gradatim."
        )
    # Version 1 knew its parameters by their order alone.
    return {"params": None, **state} if version == 1 else dict(state)


def identities(names: Mapping[Tensor, str | None]) -> list[tuple[str | None, str]]:
    """Return what tells the parameters apart in another process: each one's name and a digest."""
    return [
        (name, hashlib.sha256(parameter.numpy().reshape(-1).data).hexdigest()[:16])
        for parameter, name in names.items()
    ]


def in_saved_order(kind: str, given: Any, names: Mapping[Tensor, str | None]) -> list[Tensor]:
    """Return the parameter for each of the `given` identities.

    The digests can tell once the model has been loaded. Where nothing does, the order counts.
    """
    if given is None:
        return list(names)
    try:
        theirs = [(name and str(name), str(digest)) for name, digest in given]
    except (TypeError, ValueError):
        raise refusal(kind, "params is no list of names and digests") from None
    own = identities(names)
    named = all(any(name for name, _ in side) for side in (own, theirs))
    both, by_name, by_digest = slice(2), slice(1), slice(1, 2)
    for part in (both, by_name, by_digest) if named else (by_digest,):
        waiting = defaultdict(list)
        for parameter, identity in reversed(list(zip(names, own, strict=True))):
            waiting[identity[part]].append(parameter)
        ordered = [found.pop() for identity in theirs if (found := waiting[identity[part]])]
        if len(ordered) == len(names) == len(theirs):
            return ordered
    if named:
        ours, others = ([name for name, _ in side] for side in (own, theirs))
        raise refusal(
            kind,
            "the parameters have other names, so load the model first, or rename them",
            *[f"{name} is missing" for name in ours if name not in others],
            *[f"{name} is unknown" for name in others if name not in ours],
        )
    return list(names)


def check_layout(kind: str, state: Any, model: Any) -> None:
    """Raise unless `state` has the keys of `model`, and numbers of the shape of each array."""
    if problems := _differences(state, model, ""):
        raise refusal(kind, *problems)


def _differences(given: Any, model: Any, name: str) -> list[str]:
    if isinstance(model, Tensor | np.ndarray):
        if not isinstance(given, Tensor | np.ndarray) or not np.can_cast(
            given.dtype, model.dtype, "same_kind"
        ):
            what = getattr(given, "dtype", type(given).__name__)
            return [f"{name} is {what}, not an array of {model.dtype}"]
        fits = given.shape == model.shape
        return [] if fits else [f"{name} has the shape {given.shape}, not {model.shape}"]
    if isinstance(model, list) and isinstance(given, list | tuple):
        model, given = dict(enumerate(model)), dict(enumerate(given))
    elif not isinstance(model, dict | list):
        return []
    elif not (isinstance(model, dict) and isinstance(given, Mapping)):
        return [f"{name} is {type(given).__name__}, not {type(model).__name__}"]
    prefix = name and f"{name}."
    problems = [f"{prefix}{key} is missing" for key in model if key not in given]
    problems += [f"{prefix}{key} is unknown" for key in given if key not in model]
    for key in model:
        problems += _differences(given[key], model[key], f"{prefix}{key}") if key in given else []
    return problems


def numbers(value: Tensor | Array) -> Array:
    """Return the entries of a checked value, which must not be written to."""
    return np.asarray(value.detach() if isinstance(value, Tensor) else value, np.float64, copy=None)
