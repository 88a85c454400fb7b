"""Kills and outages at seeded moments. Nothing may be lost or doubled."""
