"""The public classes and functions for tables."""
