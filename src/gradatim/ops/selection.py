"""Reading and adding at indices that are themselves tensors."""

__all__: list[str] = []
