"""Choosing what to train, what to start from, and scoring what was trained."""
