"""What every layer shares: schemas, slices, commits, predicates, errors and the format interface."""
