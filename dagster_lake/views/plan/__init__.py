"""The plan of a query: a graph of relational nodes, and how to build one."""
