"""Where entries stand in sorted order."""

__all__: list[str] = []
