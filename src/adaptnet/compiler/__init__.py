"""Traces elementwise functions into graphs, and compiles kernels for the CPU."""
