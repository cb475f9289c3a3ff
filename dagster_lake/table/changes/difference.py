"""The changes that lead from one table's rows to another's, found by comparing them in pieces."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.model.errors import SchemaError, error_context
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import column, columns, polars_schema, project
from dagster_lake.table.changes.feed import LABELS, ChangeFeed, labels
from dagster_lake.table.frames.multiset import paired, without
from dagster_lake.table.scan.reader import lazy_frame
from dagster_lake.table.scan.scan import narrowed, scan_state
from dagster_lake.table.scan.spool import Spool, by_key

_PARTNER, _ROUNDED = "_lake_partner", "_lake_rounded"


class Side(NamedTuple):
    name: str
    state: TableState
    partitions: pl.Expr | None = None

    def scan(self) -> pl.LazyFrame:
        return narrowed(scan_state(self.name, self.state), self.state.metadata.schema, None, self.partitions)


class Piece(NamedTuple):
    """By change type, all changes of some keys. The two halves of an update have the same position."""

    delete: pl.DataFrame
    update_preimage: pl.DataFrame
    update_postimage: pl.DataFrame
    insert: pl.DataFrame


class Difference(ChangeFeed):
    def __init__(
        self,
        old: Side,
        new: Side,
        key: Sequence[str] | None,
        names: Sequence[str] | None,
        time: datetime | None,
    ) -> None:
        self.old, self.new, self._time = old, new, time
        schemas = [side.state.metadata.schema for side in (new, old)]
        keys = (side.state.metadata.primary_key for side in (new, old))
        shared = (each for each in keys if each and all(set(each) <= set(schema.names) for schema in schemas))
        self.key = next(shared, ()) if key is None else key
        compared = polars_schema(
            project(schemas[0], [*self.key, *names] if names else [*schemas[0].names, *self.key])
        )
        with error_context(old.name):
            project(schemas[1], self.key)
        before = polars_schema(schemas[1])
        self._dtypes = {
            name: _common_type(name, before.get(name, each), each) for name, each in compared.items()
        }

    def pieces(self) -> Iterator[Piece]:
        names = list(self._dtypes)
        sides = [Spool.of(self._typed(each.scan(), side)) for side, each in enumerate((self.old, self.new))]
        for old, new in (
            (each.whole() for each in piece) for piece in by_key(sides, [self.key or names] * 2)
        ):
            gone, come = (without(*pair, old.columns).drop(_ROUNDED) for pair in ((old, new), (new, old)))
            if not self.key:
                yield Piece(gone, gone.clear(), come.clear(), come)
                continue
            come = come.with_row_index(_PARTNER)
            gone = paired(gone, come, self.key, **{_PARTNER: pl.col(_PARTNER)})
            partners = gone[_PARTNER].drop_nulls()
            parts = (
                gone.filter(pl.col(_PARTNER).is_null()),
                gone.drop_nulls(_PARTNER),
                come[partners],
                come.remove(pl.col(_PARTNER).is_in(partners.implode())),
            )
            yield Piece(*(each.select(columns(names)) for each in parts))

    def labelled(self) -> pl.LazyFrame:
        return lazy_frame("", {**self._dtypes, **LABELS}, lambda *_: self._rows)

    @cached_property
    def _rows(self) -> Spool:
        frames = (
            rows.with_columns(**labels(change_type, self.new.state.version, self._time))
            for piece in self.pieces()
            for change_type, rows in piece._asdict().items()
        )
        return Spool({**self._dtypes, **LABELS}, frames)

    def _typed(self, rows: pl.LazyFrame, side: int) -> pl.LazyFrame:
        """A row with a number that the common type rounds is equal to none of the other side."""
        own = rows.collect_schema()
        is_rounded = (
            column(name).cast(dtype).cast(own[name], strict=False).ne_missing(column(name))
            for name, dtype in self._dtypes.items()
            if own.get(name, dtype) != dtype and dtype.is_numeric()
        )
        rows = rows.with_columns(
            *(pl.lit(None).alias(name) for name in self._dtypes if name not in own),
            pl.when(pl.any_horizontal(False, *is_rounded)).then(side).alias(_ROUNDED),
        )
        # Unlike a cast, this matches the fields of structs by name.
        common = pl.LazyFrame(schema={**self._dtypes, _ROUNDED: pl.Int32()})
        return pl.concat([common, rows.select(columns(common.collect_schema()))], how="vertical_relaxed")


def _common_type(name: str, old: pl.DataType, new: pl.DataType) -> pl.DataType:
    with suppress(PolarsError):
        if old.is_temporal() == new.is_temporal() or pl.String in (old, new):
            frames = [pl.DataFrame(schema={"value": each}) for each in (new, old)]
            return pl.concat(frames, how="vertical_relaxed").schema["value"]
    raise SchemaError(
        f"its column {name!r} is {new}, and cannot be compared with the other table's {old}. "
        "Name the other columns to compare."
    )
