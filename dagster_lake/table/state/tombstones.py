"""Remember deletes for a while, by their keys' hashes, so that a late event cannot undo one."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import chain, islice, permutations

import polars as pl
import pyarrow as pa

from dagster_lake.model.digest import digest
from dagster_lake.model.schema import column, columns, identity, polars_schema
from dagster_lake.table.frames.multiset import join_on
from dagster_lake.table.frames.sequences import is_earlier, latest, numbered
from dagster_lake.table.frames.stable_hash import HASH, key_hashes
from dagster_lake.table.state.kinds import TOMBSTONES
from dagster_lake.table.state.state import State

DEFAULT_RETENTION = timedelta(days=30)
SEQUENCE, DELETED_AT = "_lake_sequence", "_lake_deleted_at"
_NEWEST = "_lake_newest"
_MOST_ORDERS = 5040


class Tombstones:
    """Those of one key and one sequence."""

    def __init__(
        self, state: State, key: Sequence[str], sequence: Sequence[str], retention: timedelta
    ) -> None:
        self._key, self._sequence = _hashed_order(state, key, sequence), sequence
        self._at = numbered(SEQUENCE, len(sequence))
        self.record, sources = (
            tombstone_record(state.schema, self._key, sequence),
            dict(zip(self._at, sequence, strict=True)),
        )
        self.sequence_values = [column(name).alias(at) for at, name in sources.items()]
        dtypes = {
            **dict.fromkeys(HASH, pl.UInt64()),
            **{at: polars_schema(state.schema)[name] for at, name in sources.items()},
            DELETED_AT: pl.Datetime("us", "UTC"),
        }
        known = state.recent(self.record, retention, arrived=DELETED_AT, sequence=sources)
        self._known = pl.DataFrame(schema=dtypes) if known is None else known

    def of(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The deletes of these rows' keys: the key's columns, the sequence's and `DELETED_AT`."""
        keys, known = (
            rows.select(columns(self._key)).unique(),
            self._known.select(*HASH, *self._at, DELETED_AT),
        )
        if known.is_empty():
            return keys.clear().hstack(known.drop(HASH))
        return keys.hstack(key_hashes(keys)).join(known, on=HASH).drop(HASH)

    def outrank(self, events: pl.DataFrame) -> pl.Series:
        """For each event, whether a later delete of its key is remembered."""
        if self._known.is_empty():
            return pl.repeat(False, events.height, eager=True)
        beside = join_on(events, latest(self.of(events), self._key, self._at), self._key, "left")
        return beside.select(is_earlier(self._sequence, self._at)).to_series()

    def new(self, deletes: pl.DataFrame, *beside: pl.Expr) -> pl.DataFrame | None:
        """The entries of those that are not known. `beside` gives `SEQUENCE`, and what else to keep."""
        if deletes.is_empty():
            return None
        entries = key_hashes(deletes.select(columns(self._key))).hstack(
            deletes.with_columns(beside).select(columns(each.meta.output_name() for each in beside))
        )
        known = pl.concat([entries.clear(), self._known], how="diagonal")
        entries = join_on(entries, known, [name for name in entries.columns if name != DELETED_AT], "anti")
        now = pl.lit(datetime.now(UTC)).alias(DELETED_AT)
        return entries if DELETED_AT in entries.columns else entries.with_columns(now)

    def after(self, new: pl.DataFrame) -> pl.DataFrame:
        return pl.concat([self._known, new], how="diagonal")

    def latest_after(self, new: pl.DataFrame) -> pl.DataFrame:
        """Without the earlier deletes of the same keys and partitions, which outrank less and lapse first."""
        entries, newest = self.after(new), numbered(_NEWEST, len(self._at))
        known, new = entries.head(self._known.height), entries.tail(new.height)
        alike = [name for name in entries.columns if name not in (*self._at, DELETED_AT)]
        last = latest(new, alike, self._at).rename(dict(zip(self._at, newest, strict=True)))
        return pl.concat(
            [join_on(known, last, alike, "left").remove(is_earlier(self._at, newest)).drop(newest), new]
        )


def tombstone_record(schema: pa.Schema, key: Sequence[str], sequence: Sequence[str]) -> str:
    own, ordering = ([identity(schema.field(name)) for name in names] for names in (key, sequence))
    identities = [*own, ordering if len(ordering) > 1 else ordering[0]]
    return f"{TOMBSTONES.record}{digest(repr(identities)):016x}"


def _hashed_order(state: State, key: Sequence[str], sequence: Sequence[str]) -> list[str]:
    """A rename must not change it. Earlier releases took the order of the names that the columns had then."""
    lasting = sorted(key, key=lambda name: identity(state.schema.field(name)))
    if state.records(TOMBSTONES):
        for order in chain([lasting], islice(permutations(sorted(key)), _MOST_ORDERS)):
            if tombstone_record(state.schema, order, sequence) in state.files:
                return list(order)
    return lasting
