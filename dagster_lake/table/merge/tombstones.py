"""Remember deleted keys for a while, so that a late update does not bring one back."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Records
from dagster_lake.model.schema import column, columns, identity, polars_schema, project
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.stable_hash import HASH, key_hashes
from dagster_lake.table.metadata.state_store import STATE, digest, read_state

DEFAULT_RETENTION = timedelta(days=30)

_SEQUENCE, _DELETED_AT = "_lake_sequence", "_lake_deleted_at"


class Tombstones:
    def __init__(
        self,
        store: Store,
        records: Records,
        schema: pa.Schema,
        key: Sequence[str],
        sequence: str,
        retention: timedelta,
    ) -> None:
        self._key = key
        self._sequence = column(sequence)
        self._now = datetime.now(UTC)
        schema = project(schema, [*sorted(key), sequence])
        self._record = f"{STATE}tombstones/{digest(repr([identity(field) for field in schema])):016x}"
        dtypes = {
            **dict.fromkeys(HASH, pl.UInt64()),
            _SEQUENCE: polars_schema(schema)[sequence],
            _DELETED_AT: pl.Datetime("us", "UTC"),
        }
        self._known = pl.DataFrame(schema=dtypes)
        if (number := records.get(self._record)) is not None:
            stored = read_state(store, number).cast(pl.Schema(dtypes))
            self._known = stored.filter(pl.col(_DELETED_AT) > self._now - retention)

    def outrank(self, events: pl.DataFrame) -> pl.Series:
        """For each event, whether a later delete of its key is remembered."""
        if self._known.is_empty():
            return pl.repeat(False, events.height, eager=True)
        return (
            self._beside_known(events)
            .select((pl.col("own") < pl.col(_SEQUENCE)).fill_null(False))
            .to_series()
        )

    def state_updates(self, deletes: pl.DataFrame) -> pl.DataFrame | None:
        if deletes.is_empty():
            return None
        state_updates = self._beside_known(deletes).remove(pl.col("own") <= pl.col(_SEQUENCE))
        return state_updates.select(
            *HASH, pl.col("own").alias(_SEQUENCE), pl.lit(self._now).alias(_DELETED_AT)
        )

    def after(self, state_updates: pl.DataFrame) -> tuple[str, pl.DataFrame]:
        return self._record, pl.concat([self._known.join(state_updates, on=HASH, how="anti"), state_updates])

    def _beside_known(self, events: pl.DataFrame) -> pl.DataFrame:
        hashes = key_hashes(events.select(columns(sorted(self._key))))
        hashed = hashes.with_columns(own=events.select(self._sequence).to_series())
        return hashed.join(self._known, on=HASH, how="left", maintain_order="left")
