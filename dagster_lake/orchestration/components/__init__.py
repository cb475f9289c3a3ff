"""The lake, external sources and maintenance, for `defs.yaml`."""
