"""Special functions, with SciPy's names and signatures."""

__all__: list[str] = []
