"""The kernels that stage 3 calls, each of which writes its own LLVM text."""
