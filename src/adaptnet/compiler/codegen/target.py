"""The CPU that code is compiled for."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from adaptnet.compiler.codegen.llvm_ir import BYTES_PER_ELEMENT


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    register_count: int  # of vector registers

    def get_lane_count(self, element_type: str) -> int:
        return self.vector_bytes // BYTES_PER_ELEMENT[element_type]


@functools.cache
def detect_host_target() -> CpuTarget:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if features.get("avx512f"):
        vector_bytes, registers = 64, 32
    elif triple.startswith("x86_64"):
        vector_bytes, registers = 32 if features.get("avx") else 16, 16
    else:
        vector_bytes, registers = 16, 32
    return CpuTarget(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)
