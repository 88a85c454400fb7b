"""Servers that are rented from Clore.ai, one for a job at a time."""
