"""Judge a table as it would be after a commit."""
