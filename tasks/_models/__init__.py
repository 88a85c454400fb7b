"""Choosing a recipe, resolving a model, exporting it, and the promotion rule."""
