"""Lakehouse tables as Dagster assets."""

import lazy_loader

# Each name in `__init__.pyi` is imported on first use, so that tables work without loading Dagster.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
