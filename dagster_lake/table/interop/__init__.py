"""List one table's data files in a table of another format."""
