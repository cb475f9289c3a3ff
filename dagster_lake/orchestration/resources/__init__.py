"""The resource and the IO manager."""
