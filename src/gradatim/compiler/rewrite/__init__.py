"""Stage 1: graph to graph. What is left has a lowering for every node."""
