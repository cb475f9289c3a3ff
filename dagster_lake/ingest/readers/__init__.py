"""Split each kind of file into columns."""
