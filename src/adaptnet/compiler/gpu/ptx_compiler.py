"""Compiles LLVM IR on standard input to PTX on standard output.

It runs as a script in its own process: llvmlite has one lock for all compilations, and the options
that this sets are global.
"""

import sys

import llvmlite.binding as llvm


def compile_to_ptx(source: str) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("", "--nvptx-short-ptr")  # 32-bit addresses for shared memory
    # The driver translates this for any later architecture.
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_80", opt=2)
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    module = llvm.parse_assembly(header + source)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    pass_builder = llvm.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return str(machine.emit_assembly(module))


if __name__ == "__main__":
    sys.stdout.write(compile_to_ptx(sys.stdin.read()))
