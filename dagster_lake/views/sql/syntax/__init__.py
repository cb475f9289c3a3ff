"""What the text of a query tells, with no table opened."""
