"""The derivative rule, for arrays of any framework. Start at `rule.py`."""
