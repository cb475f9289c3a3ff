"""Conditions on rows: parse them, take them apart, and skip the files that they rule out."""
