"""The CPU target: a program is a list of calls of kernels that serve every size."""
