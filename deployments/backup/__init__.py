"""Backing up a home into one file, and restoring it. Nothing here imports Prefect or mlflow."""
