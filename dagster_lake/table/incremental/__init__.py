"""Refresh a table from the changes of its sources."""
