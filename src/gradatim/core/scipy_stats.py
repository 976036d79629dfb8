"""The one branch of `scipy.stats` that a traced tensor takes without a value.

From 1.18 on, SciPy asks whether a one-dimensional sample has a NaN, so as to return NaN at once.
It spares only JAX that question. A traced tensor answers no, and selects in place of the branch.
"""

from typing import Any

from gradatim.core.context import user_frame


def propagated_nan(has_nan: Any) -> bool:
    """If SciPy is asking that question, make its samples all NaN where the answer would be yes."""
    frame = user_frame()
    if frame.f_code.co_name != "axis_nan_policy_wrapper":
        return False
    names = frame.f_locals
    flags, samples = names.get("contains_nan"), names.get("samples")
    if not (isinstance(flags, list) and isinstance(samples, list)):
        return False
    if names.get("nan_policy") != "propagate" or not any(flag is has_nan for flag in flags):
        return False
    xp = has_nan.__array_namespace__()
    samples[:] = [xp.where(has_nan, xp.nan, sample) for sample in samples]
    return True
