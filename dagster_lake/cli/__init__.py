"""The `dagster-lake` command."""
