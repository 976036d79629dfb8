"""From a graph of primitives to something that runs."""
