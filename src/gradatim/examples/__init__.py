"""Complete programs, short enough to copy. They need the `examples` extra."""
