"""Converters from the published files of the built-in datasets to archives of class folders."""
