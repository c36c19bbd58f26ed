"""Random points of a set, on NumPy arrays: the density of the layer's output, and random vertices."""
