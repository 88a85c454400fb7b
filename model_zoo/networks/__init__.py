"""The networks, with one file for each family."""
