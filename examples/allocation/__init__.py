"""Soft actor-critic on a resource-allocation task with linear limits."""
