"""Checks that LLVM can run, and compiles common kernels while PyTorch is being imported."""

import functools
import importlib.util
import threading

from adaptnet.errors import format_error


@functools.cache
def get_jit_unsupported_reason() -> str | None:
    if importlib.util.find_spec("llvmlite") is None:
        return "the llvmlite package is missing"
    try:
        import llvmlite.binding

        llvmlite.binding.check_jit_execution()
    except OSError as error:  # Some systems forbid executable memory.
        return f"LLVM cannot run here ({format_error(error)})"
    return None


@functools.cache
def start_background_compilation() -> None:
    if get_jit_unsupported_reason():
        return
    # An import on the background thread could see a partially initialized module.
    from adaptnet.compiler.codegen import target
    from adaptnet.compiler.codegen.kernels import control, gather, matmul
    from adaptnet.compiler.codegen.llvm_ir import FLOAT32, FLOAT64
    from adaptnet.compiler.runtime import jit

    host = target.detect_host_target()

    kernels: list[jit.Kernel] = [
        control.RepeatKernel(),
        gather.ShuffleRowsKernel(),
        *(gather.GatherTransposeKernel(FLOAT32, group) for group in (1, 4)),
        *(control.CopyToSlotKernel(element_type) for element_type in (FLOAT32, FLOAT64)),
    ]
    for vector_count in (2, 3) if host.register_count == 16 else (4,):
        max_rows = matmul.compute_max_tile_rows(vector_count, host.register_count)
        kernels += [matmul.TiledMatmulKernel(FLOAT32, max_rows - i, vector_count) for i in (0, 1)]
    load = jit.get_compiler(host).get_kernel_address
    threading.Thread(target=lambda: list(map(load, kernels)), name="adaptnet compiler").start()
