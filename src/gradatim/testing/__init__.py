"""Checks for users' own operators and derivative rules."""

from gradatim.testing.checks import check_grad

__all__ = ["check_grad"]
