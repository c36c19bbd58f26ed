"""Compiles and launches the GPU kernels, on a card or in the emulator."""
