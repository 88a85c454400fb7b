"""What a run shows in Prefect while it goes, and when it ends."""
