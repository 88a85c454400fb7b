"""Slurm: the launcher, and the batch script and options that it submits."""
