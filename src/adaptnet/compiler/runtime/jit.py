"""Compiles a kernel, or reads it from the cache, and loads its machine code into this process."""

import functools
import hashlib
import os
import threading
from typing import Protocol

import llvmlite
import llvmlite.binding as llvm

from adaptnet.compiler.codegen import llvm_ir
from adaptnet.compiler.codegen.target import CpuTarget
from adaptnet.compiler.runtime import kernel_cache


class Kernel(Protocol):
    """Hashable. Equal kernels emit the same code."""

    def emit_ir(self, builder: llvm_ir.FunctionBuilder, target: CpuTarget) -> None: ...


_llvm_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child process must not inherit a compilation in progress.
    os.register_at_fork(
        before=_llvm_lock.acquire,
        after_in_parent=_llvm_lock.release,
        after_in_child=_llvm_lock.release,
    )


def generate_kernel_ir(kernel: Kernel, target: CpuTarget) -> str:
    builder = llvm_ir.FunctionBuilder()
    kernel.emit_ir(builder, target)
    return builder.to_source()


def create_target_machine(target: CpuTarget) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, opt=2, jit=True)


class JitCompiler:
    """Owns the code that it loads. `get_compiler` keeps it alive until the process exits."""

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self._target_machine = create_target_machine(target)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target_machine)
        self._addresses: dict[Kernel, int] = {}

    def get_kernel_address(self, kernel: Kernel) -> int:
        if (address := self._addresses.get(kernel)) is None:
            with _llvm_lock:
                address = self._addresses.get(kernel) or self._load_kernel(kernel)
                self._addresses[kernel] = address
        return address

    def load_source(self, source: str) -> int:
        """Return the address of the function that `source` defines."""
        with _llvm_lock:
            return self._load_source(source)

    def _load_kernel(self, kernel: Kernel) -> int:
        return self._load_source(generate_kernel_ir(kernel, self.target))

    def _load_source(self, source: str) -> int:
        identity = f"{llvmlite.__version__} {self.target} {source}"
        name = f"k{hashlib.sha256(identity.encode()).hexdigest()[:40]}"
        if address := self._engine.get_function_address(name):  # Another kernel has this source.
            return address
        code = kernel_cache.read_object_code(name)
        if code is None:
            source = source.replace(f"@{llvm_ir.PLACEHOLDER_NAME}(", f"@{name}(")
            code = self._target_machine.emit_object(llvm.parse_assembly(source))
            kernel_cache.write_object_code(name, code)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return self._engine.get_function_address(name)


_get_cached_compiler = functools.cache(JitCompiler)


def get_compiler(target: CpuTarget) -> JitCompiler:
    with _llvm_lock:  # A duplicate would be garbage-collected, which would unload its code.
        return _get_cached_compiler(target)
