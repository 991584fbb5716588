"""Threads, memory, progress, safe output files, and the vector type of the Numba kernels."""
