"""Lowers a method to a CPU kernel, in which each SIMD lane solves a problem."""
