"""Label tables: one parser for each kind of file, and one way to read their columns and cells."""
