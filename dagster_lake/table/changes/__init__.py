"""Work out what changed between two versions."""
