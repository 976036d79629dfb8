"""Distances between points."""

__all__: list[str] = []
