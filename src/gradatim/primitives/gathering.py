"""Reading and adding at computed indices."""

__all__: list[str] = []
