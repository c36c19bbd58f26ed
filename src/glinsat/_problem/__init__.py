"""Constraint data as users give it, and its standard form."""
