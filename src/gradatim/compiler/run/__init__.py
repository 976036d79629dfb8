"""Stage 4: machine code in this process, its cache, and the threads that run it."""
