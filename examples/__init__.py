"""The four applications of the GLinSAT paper. Run one with `python -m examples.NAME`."""
