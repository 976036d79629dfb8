"""Operations on the bits of integers."""

__all__: list[str] = []
