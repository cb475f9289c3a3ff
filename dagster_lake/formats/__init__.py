"""One package a table format: metadata in, metadata out."""
