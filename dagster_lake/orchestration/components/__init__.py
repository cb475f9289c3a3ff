"""The lake, outside tables and maintenance, for `defs.yaml`."""
