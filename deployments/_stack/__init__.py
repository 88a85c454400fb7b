"""The servers and workers that pixkiln runs on one machine."""
