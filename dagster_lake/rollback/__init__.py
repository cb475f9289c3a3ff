"""Take several tables back to one consistent point."""
