"""Reduce a merge's source to one event a key: a row to store, or a delete."""

from collections.abc import Sequence

import polars as pl

from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import CHANGE_TYPE, COMMIT_TIMESTAMP, COMMIT_VERSION, column, columns, listed
from dagster_lake.table.frames.display import examples
from dagster_lake.table.frames.multiset import join_on
from dagster_lake.table.state.events import IS_DELETE

_RETRACTS, _INDEX = "_lake_retracts", "_lake_index"
_RETRACTIONS, _ASSERTIONS = ["delete", "update_preimage"], ["insert", "update_postimage"]


def one_event_a_key(
    rows: pl.DataFrame,
    is_delete: pl.Series,
    control: pl.DataFrame,
    key: Sequence[str],
    sequence: Sequence[str],
    *,
    keeps_first: bool,
) -> pl.DataFrame:
    """`control` holds the change columns that came with the rows, if any."""
    events = rows.with_columns(is_delete.alias(IS_DELETE))
    if CHANGE_TYPE in control.columns:
        events = _apply_change_types(events, control, key)
    keys = pl.struct(columns(key)) if len(key) > 1 else column(key[0])
    for name in sequence:
        check_ordered(events, key, name)
    if keeps_first:
        events = events.sort(columns(sequence), maintain_order=True) if sequence else events
        return events.filter(keys.is_first_distinct())
    if events.select(keys.n_unique()).item() == events.height:
        return events
    if not sequence:
        repeated = events.filter(keys.is_duplicated())
        raise InputError(
            f"the source has several rows for the keys {_some(repeated, key)} of {listed(key)}. "
            "Keep one row a key, or name the column that orders them in `sequence_by`."
        )
    ordered = events.with_row_index(_INDEX).sort(columns(sequence), maintain_order=True)
    return ordered.filter(keys.is_last_distinct()).sort(_INDEX).drop(_INDEX)


def check_ordered(rows: pl.DataFrame, key: Sequence[str], sequence: str) -> None:
    value = column(sequence)
    is_unordered = value.is_null() | value.is_nan() if rows.schema[sequence].is_float() else value.is_null()
    if (unordered := rows.filter(is_unordered)).height:
        raise InputError(
            f"the sequence column {sequence!r} is null or NaN for the keys {_some(unordered, key)}. "
            "Give every row a sequence value."
        )


def of_last_commit(
    rows: pl.DataFrame, control: pl.DataFrame, key: Sequence[str], logs: Sequence[Sequence[int]]
) -> pl.Series:
    """`logs` has each input's versions, oldest first. Only times can order the commits of two inputs."""
    order = [pl.col(name) for name in (COMMIT_TIMESTAMP, COMMIT_VERSION) if name in control.columns]
    if COMMIT_VERSION in control.columns:
        places = {version: place for log in logs for place, version in enumerate(log)}
        place = pl.col(COMMIT_VERSION).replace_strict(places, default=None, return_dtype=pl.Int64)
        # Two inputs may use the same numbers, which then rise along both logs.
        if len(logs) == 1 or any(list(log) != sorted(log) for log in logs):
            order.insert(0 if len(logs) == 1 else -1, place.alias(_INDEX))
    if not order:
        raise InputError(
            f'with changes="all", a merge needs {COMMIT_VERSION} to order the rows. Keep that column.'
        )
    rank = control.select(pl.struct(order).rank("dense").alias(_INDEX)).to_series()
    is_last = pl.col(_INDEX) == pl.col(_INDEX).max().over(columns(key))
    return rows.with_columns(rank).select(is_last).to_series()


def _apply_change_types(events: pl.DataFrame, control: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    change_types = control[CHANGE_TYPE].cast(pl.String)
    if not (known := change_types.is_in([*_RETRACTIONS, *_ASSERTIONS]).fill_null(False)).all():
        choices = listed([*_ASSERTIONS, *_RETRACTIONS])
        raise InputError(
            f"a row's {CHANGE_TYPE} is {change_types.filter(~known)[0]!r}. Choose from {choices}."
        )
    values = [name for name in events.columns if name != IS_DELETE]
    events = events.with_columns(change_types.is_in(_RETRACTIONS).alias(_RETRACTS))
    if COMMIT_VERSION in control.columns and control[COMMIT_VERSION].n_unique() > 1:
        # In a feed of single commits, a later commit takes back what an earlier one asserted.
        versions, index = pl.lit(control[COMMIT_VERSION]), pl.int_range(pl.len())
        marked = events.with_columns(_lake_version=versions, _lake_at=index)
        retracted = (
            marked.filter(_RETRACTS)
            .group_by(columns(values))
            .agg(_lake_last_at=pl.col("_lake_at").last(), _lake_last_version=pl.col("_lake_version").last())
        )
        marked = join_on(marked, retracted, values, "left")
        is_taken_back = (pl.col("_lake_last_at") > pl.col("_lake_at")) & (
            pl.col("_lake_last_version") != pl.col("_lake_version")
        )
        events = marked.remove(is_taken_back).select(columns(events.columns))
    asserted = events.remove(_RETRACTS)
    deletes = join_on(events.filter(_RETRACTS), asserted, key, "anti")
    deletes = deletes.unique(columns(key), keep="last", maintain_order=True)
    return pl.concat([deletes.with_columns(pl.lit(True).alias(IS_DELETE)), asserted]).drop(_RETRACTS)


def _some(rows: pl.DataFrame, key: Sequence[str]) -> str:
    shown = rows.select(columns(key)).unique(maintain_order=True)
    keys = (tuple(row.values()) for row in examples(shown.head(5)))
    told = ", ".join(repr(row[0] if len(row) == 1 else row) for row in keys)
    return told if shown.height <= 5 else f"{told} and {shown.height - 5} more"
