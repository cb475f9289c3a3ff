"""Reading, writing and upkeep, once for all formats."""
