"""`jit`: record a Python function as a graph, compile it, and know when that is out of date."""
