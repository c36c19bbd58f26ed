"""Launches the CPU kernels on several threads."""
