"""Views that are written in SQL, as assets."""
