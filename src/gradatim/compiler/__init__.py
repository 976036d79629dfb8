"""From a graph of primitives to machine code, which runs one tile of rows at a time."""
