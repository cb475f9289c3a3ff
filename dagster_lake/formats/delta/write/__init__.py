"""Check a write, and publish its commit."""
