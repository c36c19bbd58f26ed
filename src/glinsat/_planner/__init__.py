"""Decides what depends only on a call's structure: its backends and its stages. It also words the errors."""
