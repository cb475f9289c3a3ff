"""The steps of a query as it is written, and the rewrites that make a plan of them."""
