"""Constrained travelling salesman."""
