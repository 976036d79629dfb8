"""Exponentials, logarithms, and circular and hyperbolic functions."""

__all__: list[str] = []
