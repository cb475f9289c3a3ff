"""A local copy of what never changes. It can be lost or damaged at any time."""
