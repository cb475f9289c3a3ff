"""The Dagster integration."""
