"""Options, run tags, locations and partitions, as users give them."""
