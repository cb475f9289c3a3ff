"""A table at one version: its file slices and their statistics."""
