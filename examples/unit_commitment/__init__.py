"""Unit commitment."""
