"""Operators by family, each declared once by its decomposition."""
