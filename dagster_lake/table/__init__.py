"""Reads, writes and maintenance, written once for all formats."""
