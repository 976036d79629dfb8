"""Rounding, signs and the parts of a float."""

__all__: list[str] = []
