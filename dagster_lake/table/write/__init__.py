"""Appends, deletes, updates and schema changes, and the expectations that new rows pass."""
