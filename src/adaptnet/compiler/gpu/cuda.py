"""Loads and launches kernels through CUDA's driver, in PyTorch's context. It needs no toolkit."""

import ctypes
import functools
import hashlib
import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite
import torch
from torch import Tensor

from adaptnet.compiler.codegen.llvm_ir import PLACEHOLDER_NAME
from adaptnet.compiler.gpu.device import Launcher
from adaptnet.compiler.gpu.kernel import MAX_REGISTER_COUNT, DeviceLimits, GpuKernel
from adaptnet.compiler.gpu.nvptx import NvptxBuilder
from adaptnet.compiler.runtime import kernel_cache

_PTX_COMPILER = Path(__file__).with_name("ptx_compiler.py")


def compile_ptx(source: str, thread_count: int) -> bytes:
    """Compile the `source` of an `NvptxBuilder`, or read the result from the cache."""
    identity = f"{llvmlite.__version__} {_PTX_COMPILER.read_text()} {source}"
    key = f"ptx{hashlib.sha256(identity.encode()).hexdigest()[:40]}"
    if (ptx := kernel_cache.read_object_code(key)) is None:
        command = [sys.executable, "-P", str(_PTX_COMPILER)]
        # In its own session, since Ctrl-C lets a launch finish.
        process = subprocess.run(
            command, input=source.encode(), capture_output=True, start_new_session=True
        )
        if process.returncode:
            raise RuntimeError(
                f"LLVM could not compile the kernel: {process.stderr.decode()[-500:]}"
            )
        kernel_cache.write_object_code(key, ptx := process.stdout)
    bounds = f".maxntid {thread_count}\n.maxnreg {MAX_REGISTER_COUNT}\n"
    head, brace, body = ptx.partition(b"\n{")
    return head + b"\n" + bounds.encode() + brace + body


def _get_driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _call_driver(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_get_driver(), name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(f"{name} returned {status.name}.")
    if status:
        raise RuntimeError(f"{name} returned {status.name}.")
    return results[0] if results else None


class CudaDevice:
    target = "nvptx"

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        _call_driver("cuInit", 0)
        device, attributes = (
            _call_driver("cuDeviceGet", torch_device.index),
            _get_driver().CUdevice_attribute,
        )
        self.limits = DeviceLimits(
            *(
                _call_driver("cuDeviceGetAttribute", attribute, device)
                for attribute in (
                    attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                    attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
                )
            )
        )
        self._context = _call_driver("cuDevicePrimaryCtxRetain", device)
        self._pool = ThreadPoolExecutor(os.cpu_count(), "adaptnet compiler")
        self._launchers: dict[tuple[bytes, int, int], Future[Launcher]] = {}

    def load_kernel(self, kernel: GpuKernel) -> Future[Launcher]:
        source = kernel.generate_source(NvptxBuilder(kernel.thread_count))
        sizes = kernel.thread_count, kernel.shared_bytes
        key = hashlib.sha256(source.encode()).digest(), *sizes
        future = self._launchers.get(key)
        if future is None or (future.done() and future.exception()):
            future = self._launchers[key] = self._pool.submit(self._load_source, source, *sizes)
        return future

    def _load_source(self, source: str, thread_count: int, shared_bytes: int) -> Launcher:
        ptx = compile_ptx(source, thread_count)
        _call_driver("cuCtxSetCurrent", self._context)
        module = _call_driver("cuModuleLoadData", ptx + b"\0")  # The driver caches its assembly.
        function = _call_driver("cuModuleGetFunction", module, PLACEHOLDER_NAME.encode())
        attribute = (
            _get_driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        )
        _call_driver("cuFuncSetAttribute", function, attribute, shared_bytes)

        def launch(arenas: Tensor, arguments: Sequence[int]) -> Callable[[], float]:
            values = arenas.data_ptr(), *arguments
            parameters = values, (ctypes.c_int64,) * len(values)
            stream = torch.cuda.current_stream(self.torch_device)
            configuration = len(arenas), 1, 1, thread_count, 1, 1, shared_bytes, stream.cuda_stream
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
            _call_driver("cuCtxSetCurrent", self._context)
            _call_driver("cuLaunchKernel", function, *configuration, parameters, 0)
            end = stream.record_event(torch.cuda.Event(enable_timing=True))
            return lambda: start.elapsed_time(end) / 1000

        return launch


get_cuda_device = functools.cache(CudaDevice)
