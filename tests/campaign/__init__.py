"""Generated hard sets, a reference in 32 digits, and a judge that holds the layer to the manual's rule."""
