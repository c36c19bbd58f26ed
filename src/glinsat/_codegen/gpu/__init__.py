"""Lowers a method to a GPU kernel, in which a thread block or a single thread solves each problem."""
