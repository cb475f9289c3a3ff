"""Delta Lake, written from its transaction log protocol."""
