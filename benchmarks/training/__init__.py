"""Trains networks through models from applications, and checks every value and gradient."""

from benchmarks.training import models, semidefinite

__all__ = ["models", "semidefinite"]  # importing them registers their models
