"""Reviewing a dataset before training: wrong labels, near-duplicates and outliers."""
