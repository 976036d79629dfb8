"""The kinks that `detect_anomaly` looks for. `autodiff/kinks.py` has the method."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from gradatim.autodiff.kinks import PROBE, Probing
from gradatim.core.context import recorder, with_value
from gradatim.core.dispatch import watching
from gradatim.core.operator import emit, operator
from gradatim.core.tensor import Tensor

#: A difference of this many roundings is more than cancellation leaves.
_ROUNDINGS = 1000


@operator
def _probe(x: Tensor, calls: tuple[str, ...]) -> Tensor:
    return emit(PROBE, x, calls=calls)


def rejecting_kinks(
    run: Callable[[], list[Tensor]], without_hooks: Callable[[], list[Tensor]] | None = None
) -> list[Tensor]:
    """Return the derivatives that `run` gives. Under `detect_anomaly`, raise for one at a kink.

    That takes more runs, which use `without_hooks` if there is one, so that hooks fire once.
    """
    if watching.get() is None or recorder.get():
        return run()
    first = Probing()
    results = first.run(run)
    if not first.reached:
        return results
    usual = with_value(watching, None, without_hooks) if without_hooks else results

    def probed(on: Collection[str] | None) -> tuple[list[Tensor], bool]:
        probing = Probing(on)
        others = with_value(watching, None, probing.run, without_hooks or run)
        pairs = zip(usual, others, strict=True)
        return others, any(_differ(a, b, probing.largest) for a, b in pairs)

    calls = tuple(first.reached)
    shadows, changed = probed(None)
    if changed:
        guilty = [call for call in calls if probed([call])[1]] or calls
        raise FloatingPointError(
            f"A derivative is taken exactly at a kink of {' and of '.join(guilty)}. The slope "
            "there is a convention, so even a function that is smooth as a whole may get wrong "
            "higher derivatives. Move the point off the kink, or choose a side with gd.where: "
            "r = gd.where(x < 0, -x, x) has every derivative of abs(x) from the right."
        )
    # A later derivative may differ though this one doesn't, as the second of abs(x * x) does.
    # So with the probes on, it is taken of what they gave here.
    return [
        x - _probe(plain - shadow, calls) if shadow._step else x
        for x, plain, shadow in zip(results, usual, shadows, strict=True)
    ]


def _differ(a: Tensor, b: Tensor, terms: float) -> bool:
    if not a._type.inexact:
        return False
    finite = np.isfinite(a._value)
    ours, theirs = a._value[finite], b._value[finite]
    size = max(terms, float(np.abs(ours).max(initial=0)))
    return not np.allclose(ours, theirs, rtol=0, atol=_ROUNDINGS * np.finfo(a.dtype).eps * size)
