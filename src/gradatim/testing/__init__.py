"""Check derivatives against finite differences."""

__all__: list[str] = []
