"""The passes from a traced graph to a schedule of kernels. None depends on a symbol's size."""
