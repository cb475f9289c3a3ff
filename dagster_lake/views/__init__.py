"""Record a Polars query, plan its refresh, apply changes."""
