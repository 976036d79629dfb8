"""Runs the entries of the table of operators."""
