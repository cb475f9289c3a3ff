"""Compaction, expiry, health checks and restoring, as Dagster definitions."""
