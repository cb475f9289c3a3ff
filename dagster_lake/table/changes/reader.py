"""Read the rows that commits moved, and compare them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Commit
from dagster_lake.model.filters.expressions import has_node
from dagster_lake.model.schema import columns, polars_schema, project
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.table.changes.feed import LABELS, TIME_LABEL, TYPE_LABEL, VERSION_LABEL
from dagster_lake.table.changes.position_delta import MovedRows, PositionDelta
from dagster_lake.table.frames.multiset import join_on, paired, without
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.scan.meter import ReadMeter
from dagster_lake.table.scan.picking import selected_rows
from dagster_lake.table.scan.reader import Selection, lazy_frame, read_selections
from dagster_lake.table.scan.spool import Spool, by_key, split

COMMIT_INDEX = "_lake_step"

_OTHER_INDEX = "_lake_other_step"


@dataclass(frozen=True)
class ChangeReader:
    uri: str
    metadata: TableMetadata
    names: Sequence[str]
    """The columns asked for. Rows that differ only in others are equal."""
    where: pl.Expr | None
    commits: Sequence[Commit]
    meter: ReadMeter | None
    repeats_returns: bool = False
    """Whether a row that went and came back is given as an insert."""
    labelled_reads: list[list[str]] = field(default_factory=list)
    """The columns that each evaluation of a labelled frame asked for."""

    @property
    def key(self) -> Sequence[str]:
        key = self.metadata.primary_key
        return key if set(key) <= set(self.names) else ()

    def lazy(self, produce: Callable[[list[str]], Iterable[pl.DataFrame]], *, labelled: bool) -> pl.LazyFrame:
        """`produce` is told which of the table's columns the query uses."""
        schema = {
            **polars_schema(project(self.metadata.schema, self.names)),
            **(LABELS if labelled else {}),
        }

        def frames(names: list[str], _: object) -> Iterator[pl.DataFrame]:
            if labelled:
                self.labelled_reads.append(names)
            for frame in produce([name for name in names if name not in LABELS]):
                yield self._labelled(frame) if labelled else frame

        return lazy_frame(self.uri, schema, frames)

    def stream(self, moves: Iterable[MovedRows], names: Sequence[str]) -> Iterator[pl.DataFrame]:
        selections = (
            Selection(each.slice, each.positions, {COMMIT_INDEX: pl.lit(each.commit_index, pl.Int64)})
            for each in moves
        )
        return self.read(selections, names)

    def read(
        self, selections: Iterable[Selection], names: Sequence[str], *extra: pa.Field
    ) -> Iterator[pl.DataFrame]:
        read = read_selections if extra else selected_rows  # Only a slice's blocks know its rows' lineage.
        frames = read(selections, pa.schema([*self.fields_for(names), *extra]), meter=self.meter)
        return frames if self.where is None else (frame.filter(self.where) for frame in frames)

    def fields_for(self, names: Sequence[str]) -> pa.Schema:
        schema, where = self.metadata.schema, self.where
        if where is not None:
            names = schema.names if has_node(where, "Selector") else [*names, *where.meta.root_names()]
        return project(schema, names)

    def spooled(self, moves: Iterable[MovedRows], names: Sequence[str]) -> Spool:
        schema = {**polars_schema(project(self.metadata.schema, names)), COMMIT_INDEX: pl.Int64()}
        return Spool(schema, self.stream(moves, names))

    def net(self, position_delta: PositionDelta, *, exact_commits: bool = False) -> Spool:
        """The rows that differ, with their change type and commit: first the removed, then the added."""
        sides = [self.spooled(each, self.names) for each in (position_delta.added, position_delta.removed)]
        pieces = (
            self._net(added.whole(), removed.whole(), position_delta, exact_commits)
            for added, removed in by_key(sides, [self.key or self.names] * 2)
        )
        return in_commit_order({**sides[0].schema, TYPE_LABEL: pl.String()}, pieces)

    def _net(
        self,
        all_added: pl.DataFrame,
        all_removed: pl.DataFrame,
        position_delta: PositionDelta,
        exact_commits: bool,
    ) -> pl.DataFrame:
        """Of all the rows with some keys."""
        added, removed = (
            without(all_added, all_removed, self.names),
            without(all_removed, all_added, self.names),
        )
        if exact_commits and position_delta.transient:
            added, removed = self._before_copies(added, removed, all_added, all_removed, position_delta)
        if self.repeats_returns and all_added.height > added.height:
            cancelled = without(all_added, added, self.names)
            came, went = self._with_transient(cancelled, all_added, all_removed, position_delta)
            added = pl.concat(
                [
                    added,
                    join_on(cancelled, without(came, went, [*self.names, COMMIT_INDEX]), self.names, "semi"),
                ]
            )
        if not self.key:
            return pl.concat([with_change_type(removed, "delete"), with_change_type(added, "insert")])
        partner = {_OTHER_INDEX: pl.col(COMMIT_INDEX)}
        added, removed = (
            paired(added, removed, self.key, **partner),
            paired(removed, added, self.key, **partner),
        )
        is_update, last_index = (
            pl.col(_OTHER_INDEX).is_not_null(),
            pl.max_horizontal(COMMIT_INDEX, _OTHER_INDEX).alias(COMMIT_INDEX),
        )
        added, removed = (
            rows.with_columns(
                last_index, pl.when(is_update).then(pl.lit(half)).otherwise(pl.lit(whole)).alias(TYPE_LABEL)
            ).drop(_OTHER_INDEX)
            for rows, half, whole in (
                (added, "update_postimage", "insert"),
                (removed, "update_preimage", "delete"),
            )
        )
        return pl.concat(
            [self.dated(removed, position_delta, all_removed), added.sort(COMMIT_INDEX, maintain_order=True)]
        )

    def _before_copies(
        self,
        added: pl.DataFrame,
        removed: pl.DataFrame,
        all_added: pl.DataFrame,
        all_removed: pl.DataFrame,
        position_delta: PositionDelta,
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Each row with the last commit that really brought or took it, and not one that only copied it."""
        came, went = self._with_transient(pl.concat([added, removed]), all_added, all_removed, position_delta)

        def dated(rows: pl.DataFrame, own: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
            real = without(own, others, [*self.names, COMMIT_INDEX])
            last = real.group_by(columns(self.names)).agg(pl.col(COMMIT_INDEX).max().alias(_OTHER_INDEX))
            # Of several equal rows, each came in its own commit.
            commit_index = (
                pl.min_horizontal(COMMIT_INDEX, _OTHER_INDEX) if own is came else pl.col(_OTHER_INDEX)
            )
            rows = join_on(rows, last, self.names, "left").with_columns(commit_index.alias(COMMIT_INDEX))
            return rows.drop(_OTHER_INDEX).sort(COMMIT_INDEX, maintain_order=True)

        return dated(added, came, went), dated(removed, went, came)

    def _with_transient(
        self, wanted: pl.DataFrame, added: pl.DataFrame, removed: pl.DataFrame, position_delta: PositionDelta
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """All that came and all that went, with those rows in between that equal a wanted one."""
        came, went = [added], [removed]
        for moved in position_delta.transient:
            for rows in self.stream([moved], self.names):
                went.append(join_on(rows.select(columns(removed.columns)), wanted, self.names, "semi"))
                came.append(went[-1].with_columns(pl.lit(moved.first_index, pl.Int64).alias(COMMIT_INDEX)))
        return pl.concat(came), pl.concat(went)

    def dated(
        self, removed: pl.DataFrame, position_delta: PositionDelta, all_removed: pl.DataFrame
    ) -> pl.DataFrame:
        """A key that was updated and then deleted carries the commit of the delete."""
        is_delete = pl.col(TYPE_LABEL) == "delete"
        if removed.select(is_delete.any()).item():
            transient = self.spooled(position_delta.transient, self.key).pieces()
            deaths = [
                each.select(*columns(self.key), COMMIT_INDEX)
                for each in (all_removed, *(join_on(each, removed, self.key, "semi") for each in transient))
            ]
            last = (
                pl.concat(deaths)
                .group_by(columns(self.key))
                .agg(pl.col(COMMIT_INDEX).max().alias(_OTHER_INDEX))
            )
            commit_index = pl.when(is_delete).then(_OTHER_INDEX).otherwise(COMMIT_INDEX).alias(COMMIT_INDEX)
            removed = join_on(removed, last, self.key, "left").with_columns(commit_index).drop(_OTHER_INDEX)
        return removed.sort(COMMIT_INDEX, maintain_order=True)

    def _labelled(self, frame: pl.DataFrame) -> pl.DataFrame:
        versions = pl.Series(
            VERSION_LABEL, [commit.version for commit in self.commits], LABELS[VERSION_LABEL]
        )
        times = pl.Series(TIME_LABEL, [commit.timestamp for commit in self.commits], LABELS[TIME_LABEL])
        return frame.with_columns(versions.gather(frame[COMMIT_INDEX]), times.gather(frame[COMMIT_INDEX]))


def with_change_type(rows: pl.DataFrame, change_type: str) -> pl.DataFrame:
    return rows.with_columns(pl.lit(change_type).alias(TYPE_LABEL))


def in_commit_order(schema: Mapping[str, pl.DataType], pieces: Iterator[pl.DataFrame]) -> Spool:
    """Of pieces that each have their removed rows, and then their added rows, in that order."""
    first, second = next(pieces, None), next(pieces, None)
    if first is None or second is None:
        return Spool(schema, () if first is None else [first])
    file, is_added = SpillFile(), pl.col(TYPE_LABEL).is_in(["insert", "update_postimage"])
    runs: dict[int, Spool] = defaultdict(lambda: Spool(schema, (), file))
    for piece in chain([first, second], pieces):
        places = piece.select(is_added.cast(pl.Int64) * 2**32 + pl.col(COMMIT_INDEX)).to_series()
        for place, rows in split(piece, places):
            runs[place].add(rows)
    return Spool(schema, (rows for place in sorted(runs) for rows in runs.pop(place)))
