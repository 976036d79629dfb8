"""Hashable descriptions of loops, each of which writes its own LLVM text."""
