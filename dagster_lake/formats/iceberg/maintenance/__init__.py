"""Delete the files that no retained version needs."""
