"""Stage 2: decide what runs in tiles, in which order, and what is stored."""
