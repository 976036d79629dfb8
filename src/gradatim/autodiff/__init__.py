"""Derivatives as transforms from graph to graph."""
