"""Read rows from data files."""
