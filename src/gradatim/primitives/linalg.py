"""Factorisations and solutions of linear systems."""

__all__: list[str] = []
