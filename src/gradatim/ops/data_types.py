"""Questions about dtypes, and about this namespace."""

__all__: list[str] = []
