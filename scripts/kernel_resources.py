"""Assemble the native backend's GPU kernels without a GPU, and print their resource usage.

    python scripts/kernel_resources.py [NAME ...]

A name is a benchmark module, or a shape such as 8-64-64-1/128/relu: the layer widths, the batch
size and the activation. It uses the `ptxas` in Triton's package.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import triton
from benchmarks.markdown import print_header, print_row
from benchmarks.synthetic_packs import DEFAULT_SHAPES, create_specs
from benchmarks.training_cases import MODULE_SWEEPS

from adaptnet.backends.native.gpu.kernel import TrainingKernel
from adaptnet.compiler.gpu.cuda import compile_ptx
from adaptnet.compiler.gpu.emulator import H100_LIMITS
from adaptnet.compiler.gpu.kernel import DeviceLimits, GpuKernel
from adaptnet.compiler.gpu.nvptx import NvptxBuilder

LIMITS = {"sm_80": DeviceLimits(163 * 1024, 164 * 1024), "sm_90": H100_LIMITS}


class Resources(NamedTuple):
    register_count: int
    spilled_bytes: int


def assemble_kernel(kernel: GpuKernel, architecture: str) -> Resources:
    source = kernel.generate_source(NvptxBuilder(kernel.thread_count))
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "kernel.ptx").write_bytes(
            compile_ptx(source, kernel.thread_count)
        )
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", path]
        log = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, check=True
        ).stderr
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores"
    return Resources(*(int(re.search(pattern, log)[1]) for pattern in patterns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*DEFAULT_SHAPES, *MODULE_SWEEPS])
    has_spills = False
    print_header(
        "network",
        "target",
        "threads",
        "blocks",
        "shared memory",
        "fits",
        "registers",
        "spills",
        "time",
    )
    for name in parser.parse_args().names:
        for architecture, limits in LIMITS.items():
            (spec,), start_time = create_specs(name, backend="native"), time.perf_counter()
            kernel = TrainingKernel.build(spec, limits).code
            resources = assemble_kernel(kernel, architecture)
            has_spills |= kernel.fits_shared_memory and resources.spilled_bytes > 0
            sizes = kernel.thread_count, kernel.blocks_per_multiprocessor
            memory = (
                f"{kernel.shared_bytes // 1024} kB",
                "yes" if kernel.fits_shared_memory else "no",
            )
            seconds = f"{time.perf_counter() - start_time:.1f} s"
            print_row(name, architecture, *sizes, *memory, *resources, seconds)
    sys.exit(has_spills)


if __name__ == "__main__":
    main()
