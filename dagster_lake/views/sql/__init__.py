"""SQL views: a query in the dialect of DuckDB, and with its meaning, as a plan."""
