"""Start runs when rows change."""
