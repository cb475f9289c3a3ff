"""Writes that match rows by key."""
