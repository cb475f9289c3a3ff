"""Bytes and Parquet files, through fsspec."""
