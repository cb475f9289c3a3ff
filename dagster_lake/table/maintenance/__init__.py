"""Compaction, expiry, orphan removal and restore."""
