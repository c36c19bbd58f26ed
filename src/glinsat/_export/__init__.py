"""Exports a layer as an object file and a C header."""
