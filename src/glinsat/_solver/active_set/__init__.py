"""The active-set method. Start at `method.py`."""
