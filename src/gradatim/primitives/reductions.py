"""Reductions and scans other than the sum."""

__all__: list[str] = []
