"""Sorting, and sets."""

__all__: list[str] = []
