"""Products written in Einstein's notation."""

__all__: list[str] = []
