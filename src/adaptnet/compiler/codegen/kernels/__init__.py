"""The kernels. Sizes and addresses are run-time arguments, so all shapes share a kernel.

Nothing here imports torch, so kernels can compile while torch is being imported.
"""
