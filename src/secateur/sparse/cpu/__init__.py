"""The CPU kernels: Numba, with the inner loops written as LLVM vector instructions."""
