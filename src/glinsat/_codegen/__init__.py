"""Traces the methods to LLVM IR: one tracer, and the lowering for each kind of processor."""
