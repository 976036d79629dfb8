"""Finding entries, and interpolating between them."""

__all__: list[str] = []
