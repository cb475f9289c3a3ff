"""What a table remembers beside its rows, and how that follows the table."""
