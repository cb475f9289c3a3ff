"""Read the rows that commits moved, and compare them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl
import pyarrow as pa

from dagster_lake.model.commit import Commit
from dagster_lake.model.expressions import has_node
from dagster_lake.model.schema import columns, polars_schema, project
from dagster_lake.model.table_metadata import Definition
from dagster_lake.table.changes.feed import KIND, LABELS, TIME, VERSION
from dagster_lake.table.changes.position_delta import Moved, Movement
from dagster_lake.table.frames.multiset import join_on, paired, without
from dagster_lake.table.scan.executor import selected_rows
from dagster_lake.table.scan.reader import RowMeter, Selection, collect, lazy_frame, read_selections

STEP = "_lake_step"

_OTHER_STEP = "_lake_other_step"


@dataclass(frozen=True)
class ChangeReader:
    uri: str
    definition: Definition
    names: Sequence[str]
    """The columns asked for. Rows that differ only in others are equal."""
    where: pl.Expr | None
    commits: Sequence[Commit]
    meter: RowMeter | None
    repeats_returns: bool = False
    """Whether a row that went and came back is given as an insert."""
    labelled_reads: list[list[str]] = field(default_factory=list)
    """The columns that each evaluation of a labelled frame asked for."""

    @property
    def key(self) -> Sequence[str]:
        key = self.definition.primary_key
        return key if set(key) <= set(self.names) else ()

    def lazy(self, produce: Callable[[list[str]], Iterable[pl.DataFrame]], *, labelled: bool) -> pl.LazyFrame:
        """`produce` is told which of the table's columns the query uses."""
        schema = {
            **polars_schema(project(self.definition.schema, self.names)),
            **(LABELS if labelled else {}),
        }

        def frames(names: list[str], _: object) -> Iterator[pl.DataFrame]:
            if labelled:
                self.labelled_reads.append(names)
            for frame in produce([name for name in names if name not in LABELS]):
                yield self._labelled(frame) if labelled else frame

        return lazy_frame(self.uri, schema, frames)

    def stream(self, moves: Iterable[Moved], names: Sequence[str]) -> Iterator[pl.DataFrame]:
        selections = (
            Selection(each.slice, each.positions, {STEP: pl.lit(each.step, pl.Int64)}) for each in moves
        )
        return self.read(selections, names)

    def read(
        self, selections: Iterable[Selection], names: Sequence[str], *extra: pa.Field
    ) -> Iterator[pl.DataFrame]:
        read = read_selections if extra else selected_rows  # Only a slice's blocks know its rows' lineage.
        frames = read(selections, pa.schema([*self.fields_for(names), *extra]), meter=self.meter)
        return frames if self.where is None else (frame.filter(self.where) for frame in frames)

    def fields_for(self, names: Sequence[str]) -> pa.Schema:
        schema, where = self.definition.schema, self.where
        if where is not None:
            names = schema.names if has_node(where, "Selector") else [*names, *where.meta.root_names()]
        return project(schema, names)

    def gather(self, moves: Iterable[Moved], names: Sequence[str]) -> pl.DataFrame:
        return collect(
            self.stream(moves, names), project(self.definition.schema, names), **{STEP: pl.Int64()}
        )

    def net(self, movement: Movement, *, exact_steps: bool = False) -> pl.DataFrame:
        """The rows that differ, with their KIND and STEP: first those that go, then those that come."""
        all_born, all_died = self.gather(movement.born, self.names), self.gather(movement.died, self.names)
        born, died = without(all_born, all_died, self.names), without(all_died, all_born, self.names)
        if exact_steps and movement.passing:
            born, died = self._before_copies(born, died, all_born, all_died, movement)
        if self.repeats_returns and all_born.height > born.height:
            cancelled = without(all_born, born, self.names)
            came, went = self._with_passing(cancelled, all_born, all_died, movement)
            born = pl.concat(
                [born, join_on(cancelled, without(came, went, [*self.names, STEP]), self.names, "semi")]
            )
        if not self.key:
            return pl.concat([as_kind(died, "delete"), as_kind(born, "insert")])
        partner = {_OTHER_STEP: pl.col(STEP)}
        born, died = paired(born, died, self.key, **partner), paired(died, born, self.key, **partner)
        is_update, last_step = (
            pl.col(_OTHER_STEP).is_not_null(),
            pl.max_horizontal(STEP, _OTHER_STEP).alias(STEP),
        )
        born, died = (
            rows.with_columns(
                last_step, pl.when(is_update).then(pl.lit(half)).otherwise(pl.lit(whole)).alias(KIND)
            ).drop(_OTHER_STEP)
            for rows, half, whole in (
                (born, "update_postimage", "insert"),
                (died, "update_preimage", "delete"),
            )
        )
        return pl.concat([self.dated(died, movement, all_died), born.sort(STEP, maintain_order=True)])

    def _before_copies(
        self,
        born: pl.DataFrame,
        died: pl.DataFrame,
        all_born: pl.DataFrame,
        all_died: pl.DataFrame,
        movement: Movement,
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Each row with the last commit that really brought or took it, and not one that only copied it."""
        came, went = self._with_passing(pl.concat([born, died]), all_born, all_died, movement)

        def dated(rows: pl.DataFrame, own: pl.DataFrame, others: pl.DataFrame) -> pl.DataFrame:
            real = without(own, others, [*self.names, STEP])
            last = real.group_by(columns(self.names)).agg(pl.col(STEP).max().alias(_OTHER_STEP))
            # Of several equal rows, each came in its own commit.
            step = pl.min_horizontal(STEP, _OTHER_STEP) if own is came else pl.col(_OTHER_STEP)
            rows = join_on(rows, last, self.names, "left").with_columns(step.alias(STEP))
            return rows.drop(_OTHER_STEP).sort(STEP, maintain_order=True)

        return dated(born, came, went), dated(died, went, came)

    def _with_passing(
        self, wanted: pl.DataFrame, born: pl.DataFrame, died: pl.DataFrame, movement: Movement
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """All that came and all that went, with those rows in between that equal a wanted one."""
        came, went = [born], [died]
        for moved in movement.passing:
            for rows in self.stream([moved], self.names):
                went.append(join_on(rows.select(columns(died.columns)), wanted, self.names, "semi"))
                came.append(went[-1].with_columns(pl.lit(moved.first_step, pl.Int64).alias(STEP)))
        return pl.concat(came), pl.concat(went)

    def dated(self, died: pl.DataFrame, movement: Movement, all_died: pl.DataFrame) -> pl.DataFrame:
        """A key that was updated and then deleted carries the commit of the delete."""
        is_delete = pl.col(KIND) == "delete"
        if died.select(is_delete.any()).item():
            deaths = [self.gather(movement.passing, self.key), all_died.select(*columns(self.key), STEP)]
            last = pl.concat(deaths).group_by(columns(self.key)).agg(pl.col(STEP).max().alias(_OTHER_STEP))
            step = pl.when(is_delete).then(_OTHER_STEP).otherwise(STEP).alias(STEP)
            died = join_on(died, last, self.key, "left").with_columns(step).drop(_OTHER_STEP)
        return died.sort(STEP, maintain_order=True)

    def _labelled(self, frame: pl.DataFrame) -> pl.DataFrame:
        versions = pl.Series(VERSION, [commit.version for commit in self.commits], LABELS[VERSION])
        times = pl.Series(TIME, [commit.timestamp for commit in self.commits], LABELS[TIME])
        return frame.with_columns(versions.gather(frame[STEP]), times.gather(frame[STEP]))


def as_kind(rows: pl.DataFrame, kind: str) -> pl.DataFrame:
    return rows.with_columns(pl.lit(kind).alias(KIND))
