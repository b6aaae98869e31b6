"""Emits LLVM IR for the host's vector instructions."""
