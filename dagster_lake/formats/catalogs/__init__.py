"""Find tables by name, and reach their files with the credentials that a catalog gives."""
