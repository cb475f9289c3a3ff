"""An example lake: order events, the current orders, and revenue by region."""
