"""A folder of Parquet files with no table format, read as a table."""
