"""Evaluate a plan against the changes of its inputs."""

from collections.abc import Sequence

import polars as pl

from dagster_lake.model.schema import column, columns
from dagster_lake.table.changes.feed import ChangeFeed
from dagster_lake.views.lookup import with_keys
from dagster_lake.views.operators import Delta, Evaluation, Operator
from dagster_lake.views.planning import final_recompute
from dagster_lake.views.recording import replay


def widened(schema: pl.Schema, used: Sequence[str], rows: pl.LazyFrame) -> pl.LazyFrame:
    """The query names columns that it never uses, as in `drop`. Nulls stand in for those."""
    return rows.select(
        column(name) if name in used else pl.lit(None, kind).alias(name) for name, kind in schema.items()
    )


def input_changes(schema: pl.Schema, used: Sequence[str], feed: ChangeFeed) -> Delta:
    return Delta(*(widened(schema, used, side.lazy()).collect() for side in feed.difference()))


def view_changes(root: Operator, run: Evaluation, stored: pl.LazyFrame) -> Delta:
    """`stored` is the view as it is."""
    if (final := final_recompute(root)) is None or final[0].inputs[0].delta(run).is_empty:
        return root.delta(run)
    node, names, after = final
    touched = node.touched(run)
    return Delta(
        with_keys(stored, columns(names), touched).collect(),
        replay(after, node.recomputed(run, touched)).collect(),
    )
