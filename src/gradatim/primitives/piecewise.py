"""Elementwise functions with steps or kinks."""

__all__: list[str] = []
