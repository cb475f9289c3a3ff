"""The only users of the calls that Dagster does not mark public."""
