"""Stage 3: turn a schedule into buffers and kernel calls."""
