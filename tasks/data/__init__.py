"""Turning a dataset's source into a manifest, splits and decoded pixels in the cache."""
