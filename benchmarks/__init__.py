"""Scripts that measure speed, memory and robustness. Run each as `python -m benchmarks.NAME`."""
