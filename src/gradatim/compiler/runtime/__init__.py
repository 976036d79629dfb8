"""Machine code in this process: generating it, caching it, and the threads that run it."""
