"""All that is decided before a job starts: the checks, the model's name, and the recipe."""
