"""Elementary and special functions, written for vectors of any length."""
