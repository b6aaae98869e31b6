"""The kernels' accuracy, their bounds checks, their cache, and their code for other CPUs."""

import os
import re
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from training_helpers import create_config, create_members, train_to_completion

from adaptnet.backends.native.cpu import thread_autotuner
from adaptnet.compiler.codegen import target
from adaptnet.compiler.codegen.expressions import PRIMITIVE_EMITTERS
from adaptnet.compiler.codegen.kernels.control import RepeatKernel
from adaptnet.compiler.codegen.kernels.matmul import TiledMatmulKernel
from adaptnet.compiler.codegen.llvm_ir import FLOAT32
from adaptnet.compiler.codegen.target import CpuTarget
from adaptnet.compiler.cpu import operations
from adaptnet.compiler.cpu.elementwise import emit_elementwise
from adaptnet.compiler.cpu.matmul_tiling import emit_matmul
from adaptnet.compiler.cpu.operations import RowIndices
from adaptnet.compiler.cpu.program import CpuProgram
from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.expression import COMPARISONS, PRIMITIVES, ExpressionGraph, Operation
from adaptnet.compiler.runtime import jit, kernel_cache
from adaptnet.compiler.runtime.program import BoundsError

# Each target, with a pattern for its fused multiply-add.
OTHER_CPUS = {
    "skylake-avx512": (CpuTarget("x86_64-linux-gnu", "skylake-avx512", "", 64, 32), r"vfmadd.*zmm"),
    "haswell": (CpuTarget("x86_64-pc-windows-msvc", "haswell", "", 32, 16), r"vfmadd.*ymm"),
    "apple-m1": (CpuTarget("arm64-apple-darwin", "apple-m1", "", 16, 32), r"fmla.*4s"),
    "neoverse-n1": (CpuTarget("aarch64-linux-gnu", "neoverse-n1", "", 16, 32), r"fmla.*4s"),
}


def test_every_primitive_compiles_and_matches_torch():
    operands = dict.fromkeys({"add", "sub", "mul", "div", *COMPARISONS}, ("x", "y"))
    operands |= dict.fromkeys(["logical_and", "logical_or"], ("is_less", "is_small"))
    operands |= {"logical_not": ("is_less",), "where": ("is_less", "x", "y")}
    conditions = [Operation("is_less", "lt", ("x", "y")), Operation("is_small", "lt", ("y", 0.5))]
    primitives = sorted(PRIMITIVES)
    results = [Operation(name, name, operands.get(name, ("y",))) for name in primitives]
    graph = ExpressionGraph(("x", "y"), (*conditions, *results), tuple(primitives))
    inputs, actual = np.random.default_rng(0).random((2, 64)), np.zeros((len(primitives), 64))
    program = CpuProgram(CpuWorkspace(np.float64))
    emit_elementwise(program, graph, list(inputs), list(actual))
    program.run()
    np.testing.assert_allclose(actual, torch.stack(graph(*torch.from_numpy(inputs))), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"])
def test_elementary_function_is_accurate_to_four_ulps(name, dtype):
    x = np.sinh(np.linspace(-5, 5, 4096)).astype(dtype)[None]
    x[0, :9] = [np.nan, np.inf, -np.inf, 0, -1, 1e-20, -1e-20, 1000, -1000]
    actual, program = np.zeros_like(x), CpuProgram(CpuWorkspace(dtype))
    emit_elementwise(program, PRIMITIVE_EMITTERS[name], [x], [actual])
    program.run()
    expected = getattr(torch, name)(torch.tensor(x).double()).to(torch.tensor(x).dtype)
    np.testing.assert_allclose(actual, expected.numpy(), rtol=4 * np.finfo(dtype).eps)


def test_invalid_operands_raise_bounds_error():
    workspace = CpuWorkspace(np.float32)
    program, rows = CpuProgram(workspace), RowIndices(workspace.get_index_range(32), 32)
    a, b = workspace.allocate_matrix(32, 32), workspace.allocate_matrix(16, 32)
    for emit_invalid_call in (
        lambda: emit_matmul(program, a, b, a),
        lambda: emit_matmul(program, a, a[:, :3], a[:, :3]),
        lambda: emit_matmul(program, a.astype(float), a, a),
        lambda: emit_elementwise(program, abs, [b], [a]),
        lambda: emit_elementwise(program, abs, [a], [a[:, :30]]),
        lambda: RowIndices(np.array([0, 5], np.int32), upper_bound=5),
        lambda: operations.emit_gather(program, b, rows, a),
        lambda: operations.emit_transpose(program, b, a),
    ):
        with pytest.raises(BoundsError):
            emit_invalid_call()


@pytest.fixture
def count_compilations(tmp_path, monkeypatch):
    """Return a function that loads a kernel as a new process would, and counts compilations."""
    monkeypatch.setenv("ADAPTNET_CACHE", str(tmp_path / "cache"))
    emit, calls = llvm.TargetMachine.emit_object, []
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", lambda *a: calls.append(1) or emit(*a))

    def load_kernel(cpu=None):
        calls.clear()
        compiler = jit.JitCompiler(cpu or target.detect_host_target())
        assert compiler.get_kernel_address(RepeatKernel())
        return len(calls)

    return load_kernel


def test_kernel_is_compiled_once_per_cpu(count_compilations):
    assert [count_compilations(), count_compilations()] == [1, 0]
    host = target.detect_host_target()
    assert count_compilations(CpuTarget(host.triple, "", "", 16, 16)) == 1


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[98:-1]])
def test_corrupt_cache_entry_is_replaced(count_compilations, corrupt):
    count_compilations()
    (file,) = kernel_cache.get_cache_directory().iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    assert [count_compilations(), count_compilations()] == [1, 0]


def test_cache_entry_of_another_user_is_not_loaded(count_compilations, monkeypatch):
    count_compilations()
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    assert count_compilations() == 1


def test_unwritable_cache_is_ignored(count_compilations, tmp_path):
    (tmp_path / "cache").write_text("a file in place of the directory")
    assert [count_compilations(), count_compilations()] == [1, 1]


@pytest.mark.parametrize("name", OTHER_CPUS)
def test_training_kernels_compile_for_other_cpus(name, monkeypatch):
    """Train on the host with the other CPU's vector width and tiles, and then cross-compile."""
    cpu, fma_pattern = OTHER_CPUS[name]
    host, kernels = target.detect_host_target(), set()
    emulated = replace(host, vector_bytes=cpu.vector_bytes, register_count=cpu.register_count)
    get_kernel_address = jit.JitCompiler.get_kernel_address

    def record_kernel(compiler, kernel):
        kernels.add(kernel)
        return get_kernel_address(compiler, kernel)

    monkeypatch.setattr(target, "detect_host_target", lambda: emulated)
    monkeypatch.setattr(thread_autotuner, "_MAX_AUTOTUNED_WEIGHT_COUNT", 0)  # to emit barriers
    monkeypatch.setattr(jit.JitCompiler, "get_kernel_address", record_kernel)
    settings = {"model__width": [56, 64], "model__activation": "gelu", "model__dropout": 0.1}
    config = create_config(**settings, trainer__batch_size=None, trainer__dtype="float32")
    train_to_completion(create_members([config], "multiclass", rows=137), thread_count=2)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = jit.create_target_machine(cpu)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite cannot compile for {cpu.triple}")
    for kernel in kernels:
        assembly = machine.emit_assembly(llvm.parse_assembly(jit.generate_kernel_ir(kernel, cpu)))
        assert not re.search(r"\t(callq?|bl)\t[_a-z]", assembly), "a library call"
        if isinstance(kernel, TiledMatmulKernel) and kernel.element_type == FLOAT32:
            fma_count = len(re.findall(fma_pattern, assembly))
            assert fma_count == kernel.rows_per_tile * kernel.vectors_per_tile
            assert not re.search(r"[yz]mm\d+, -?\d*\(%rsp\)", assembly), "a spilled vector"
