"""Compaction, expiry, health checks and restore, as Dagster definitions."""
