"""Extremes, products and moments over axes."""

__all__: list[str] = []
