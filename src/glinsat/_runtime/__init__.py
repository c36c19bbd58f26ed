"""Compiles traced code, caches it on disk, and launches it."""
