"""Runs the entries of the table of operators. tests/test_operators.py is its one caller."""
