"""Predictive portfolio allocation."""
