"""Run parameters, and the site's settings in `pixkiln.toml`."""
