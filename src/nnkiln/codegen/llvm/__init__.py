"""Expressions and loops as LLVM IR, for any instruction set."""
