"""Partial keypoint matching with outliers."""
