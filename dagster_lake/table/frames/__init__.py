"""Frames in memory and on local disk. Nothing here knows of tables."""
