"""Tensors, their tape, and the dispatch of operators: run now, or record."""
