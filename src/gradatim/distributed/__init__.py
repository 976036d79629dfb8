"""Data parallelism on MPI."""

__all__: list[str] = []
