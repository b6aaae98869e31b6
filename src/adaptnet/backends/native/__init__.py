"""The `native` backend: a member's epochs as machine code, compiled by LLVM for this CPU."""
