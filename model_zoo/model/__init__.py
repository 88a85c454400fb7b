"""A trained model: its folder, and running it on pixels."""
