"""An automation condition that follows data versions."""

import dagster as dg


def on_new_data() -> dg.AutomationCondition:  # type: ignore[type-arg]
    """Like `AutomationCondition.eager()`, but only when an upstream's rows have changed.

    A lake asset materializes even when it has nothing to do, and `eager()` would run its children for that.

    Example::

        @lake_view(automation_condition=on_new_data())
        def revenue(orders: pl.LazyFrame) -> pl.LazyFrame: ...
    """
    when = dg.AutomationCondition
    has_changes = when.any_deps_updated().replace("newly_updated", when.data_version_changed())
    # A run reads its inputs as of its start. So neither its end nor its request handles later changes.
    is_handled = (when.newly_requested() & ~has_changes) | when.initial_evaluation()
    return (
        when.in_latest_time_window()
        & (when.newly_missing().since_last_handled() | has_changes.since(is_handled))
        & ~when.any_deps_missing()
        & ~when.any_deps_in_progress()
        & ~when.in_progress()
    ).with_label("on_new_data")
