"""A table's handle, its declared options, and the records that we keep with it."""
