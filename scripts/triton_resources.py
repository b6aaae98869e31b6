"""Compile the triton backend's training kernel without a GPU, and print its resource usage.

    python scripts/triton_resources.py [--arch 80 90] [SHAPE ...]

A shape such as 8-64-64-1/128/relu gives the layer widths, the batch size and the activation. More
than one output means classification. Spills are bytes of each thread's stack.
"""

import argparse
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from benchmarks.markdown import print_header, print_row
from benchmarks.synthetic_packs import DEFAULT_SHAPES, create_specs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from adaptnet.backends.batched.pack import Pack
from adaptnet.backends.protocol import ExecutionContext
from adaptnet.backends.spec.training_spec import TrainingSpec
from adaptnet.backends.triton import kernels
from adaptnet.backends.triton.stepper import TritonStepper

WARP_SIZE = 32


@dataclass
class KernelResources:
    register_count: int
    spilled_bytes: int
    shared_bytes: int


def compile_training_kernel(specs: list[TrainingSpec], arch: int) -> KernelResources:
    """Compile for `sm_<arch>`, specialized on the same arguments as a real launch."""
    states = [spec.create_initial_state() for spec in specs]
    stepper = Pack(specs, states, ExecutionContext(torch.device("cpu")), TritonStepper).stepper
    kernel, target = kernels.train_epoch, GPUTarget("cuda", arch, WARP_SIZE)
    compiler = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    bound = bind(**stepper.kernel_arguments, **stepper.launch_options)
    options, *source = kernel._pack_args(compiler, stepper.launch_options, *bound)

    compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return KernelResources(int(registers), int(stack), compiled.metadata.shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=DEFAULT_SHAPES)
    parser.add_argument("--arch", nargs="+", type=int, default=[80, 90])
    arguments = parser.parse_args()
    print_header("shape", "target", "registers", "spills", "shared memory")
    for shape in arguments.shapes:
        for arch in arguments.arch:
            usage = compile_training_kernel(create_specs(shape), arch)
            shared_memory = f"{usage.shared_bytes // 1024} kB"
            print_row(shape, f"sm_{arch}", usage.register_count, usage.spilled_bytes, shared_memory)


if __name__ == "__main__":
    main()
