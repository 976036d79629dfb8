"""The discrete Fourier transform."""

__all__: list[str] = []
