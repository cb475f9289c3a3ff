"""An automation condition that follows data versions."""

import dagster as dg


def on_new_data() -> dg.AutomationCondition:  # type: ignore[type-arg]
    """Like `AutomationCondition.eager()`, but only when an upstream's rows have changed.

    A lake asset materializes even when it has nothing to do, and `eager()` would run its children for that.
    The condition also waits until the blocking checks of the upstream assets have passed.

    Example::

        @lake_view(automation_condition=on_new_data())
        def revenue(orders: pl.LazyFrame) -> pl.LazyFrame: ...
    """
    when = dg.AutomationCondition
    has_changes = when.any_deps_updated().replace("newly_updated", when.data_version_changed())
    has_checks = when.any_checks_match(when.check_passed() | ~when.check_passed(), blocking_only=True)
    # `has_changes` leaves out a run that includes this asset, but a failed check ends that run before it.
    has_checked_changes = when.any_deps_match(has_checks & when.data_version_changed())
    was_left_out = (has_checked_changes & ~when.newly_updated()).since(
        when.newly_updated() | _is_handled(has_checked_changes)
    )
    # Not `all_deps_blocking_checks_passed`, which is false for a partition that has no upstream partition.
    is_unchecked = when.any_checks_match(~when.check_passed(), blocking_only=True) | (
        when.will_be_requested() & has_checks
    )
    # Dagster finds an operand's stored state by its position, so new operands go last.
    return (
        when.in_latest_time_window()
        & (
            when.newly_missing().since_last_handled()
            | has_changes.since(_is_handled(has_changes))
            | was_left_out
        )
        & ~when.any_deps_missing()
        & ~when.any_deps_in_progress()
        & ~when.in_progress()
        & ~when.any_deps_match(is_unchecked).with_label("any_deps_blocked_by_checks")
    ).with_label("on_new_data")


def _is_handled(changes: dg.AutomationCondition) -> dg.AutomationCondition:  # type: ignore[type-arg]
    """A run reads its inputs as of its start. So neither its end nor its request handles later changes."""
    when = dg.AutomationCondition
    return (when.newly_requested() & ~changes) | when.initial_evaluation()
