"""Runs a method eagerly, as batched tensor operations."""
