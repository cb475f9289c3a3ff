"""The types, operators and functions of DuckDB, as Polars expressions."""
