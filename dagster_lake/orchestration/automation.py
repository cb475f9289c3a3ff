"""An automation condition that follows data versions."""

import dagster as dg


def on_new_data() -> dg.AutomationCondition:  # type: ignore[type-arg]
    """Like `AutomationCondition.eager()`, but only when an upstream's rows have changed.

    A lake asset materializes even when it has nothing to do, and `eager()` would run its children for that.

    Example::

        @lake_view(automation_condition=on_new_data())
        def revenue(orders: pl.LazyFrame) -> pl.LazyFrame: ...
    """
    changed = dg.AutomationCondition.data_version_changed()
    return dg.AutomationCondition.eager().replace("newly_updated", changed).with_label("on_new_data")
