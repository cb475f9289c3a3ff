"""Give the names of a query their columns and its expressions their types, clause by clause."""
