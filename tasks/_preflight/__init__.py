"""The checks that can end a run before it costs anything."""
