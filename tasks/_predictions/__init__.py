"""Batch prediction: list, plan parts, score what is new, and merge the parts into the output."""
