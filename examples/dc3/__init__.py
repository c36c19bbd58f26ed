"""Learn to solve the parametric problems of DC3, with a projection as the last layer."""
