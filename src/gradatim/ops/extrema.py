"""The larger or smaller of two operands."""

__all__: list[str] = []
