"""Write functions for other programs to run."""

__all__: list[str] = []
