"""What every node does in a refresh. All frames have the node's columns and a weight."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import polars as pl

from dagster_lake.model.batching import batched_by_size
from dagster_lake.model.errors import GapError
from dagster_lake.table.frames.multiset import WEIGHT, consolidated
from dagster_lake.table.scan import spool
from dagster_lake.table.scan.key_index import FEWEST_ROWS
from dagster_lake.table.scan.spool import Spool, size_of
from dagster_lake.table.state.run_file import RunFile
from dagster_lake.table.state.runs import Runs
from dagster_lake.views.operators.inputs import InputRows
from dagster_lake.views.operators.wanted import Wanted
from dagster_lake.views.plan.lineage import column_origins
from dagster_lake.views.plan.nodes import Node
from dagster_lake.views.plan.plan import Plan
from dagster_lake.views.plan.trees import col, shown, used_columns

_FEW_ROWS, _MANY_ROWS = 100, 10_000

_Node = TypeVar("_Node", bound=Node)


@dataclass
class Resources:
    """What one refresh reads and leaves."""

    inputs: Mapping[str, InputRows]
    stored: Mapping[str, Mapping[int, RunFile]]
    """By name, the files of the state that the last refresh left."""
    state: dict[str, Runs] = field(default_factory=dict)
    costs: list[str] = field(default_factory=list)
    """Sentences on what was dear."""
    frames: Mapping[str, pl.LazyFrame] | None = None
    """In place of `inputs`, when only the rows are wanted, and no state."""


class Stored:
    """Rows of an operator's own. They are named by its node, so a frame that is used twice is stored once."""

    def __init__(
        self, resources: Resources, name: str, keys: Sequence[str], schema: Mapping[str, pl.DataType]
    ) -> None:
        self._resources, self._name, self._keys = resources, name, list(dict.fromkeys(keys))
        self._empty = pl.DataFrame(schema={**schema, WEIGHT: pl.Int64()})

    @property
    def exists(self) -> bool:
        return self._name in self._resources.stored

    @property
    def runs(self) -> Runs:
        resources = self._resources
        if self._name not in resources.state:
            if not self.exists:
                raise GapError("its state file is missing or damaged.")
            resources.state[self._name] = Runs(self._keys, resources.stored[self._name])
        return resources.state[self._name]

    def start(self, rows: Spool | pl.DataFrame) -> None:
        own = rows if isinstance(rows, Spool) else Spool(self._empty.schema, [rows])
        self._resources.state[self._name] = Runs.of(self._keys, own)

    def add(self, change: pl.DataFrame) -> None:
        self.runs.add(change.select(map(col, self._empty.columns)))

    def find(self, wanted: Wanted, since: tuple[str, Any] | None = None) -> pl.DataFrame:
        """With what this refresh has added."""
        return pl.concat([self._empty, *self.pieces(wanted, since)])

    def pieces(self, wanted: Wanted, since: tuple[str, Any] | None = None) -> Iterator[pl.DataFrame]:
        """As `find`, for some keys at a time."""

        def own(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
            rows = pl.concat([self._empty, *parts]).lazy()
            return consolidated(
                wanted.among(rows.filter(col(since[0]).to_physical() >= since[1]) if since else rows)
            )

        batches = batched_by_size(self.runs.parts(wanted.by_column(), since), size_of, 2 * spool.PIECE_BYTES)
        found = map(own, batches)
        if len(first := list(islice(found, 2))) < 2:
            return iter(first)
        pieces = Spool(self._empty.schema, chain(first, found)).by_key(self._keys)
        return (consolidated(each.lazy()) for each in pieces)


class Operator(ABC, Generic[_Node]):
    def __init__(self, node: _Node, inputs: Sequence["Operator[Any]"], resources: Resources) -> None:
        self.node, self.inputs, self.resources = node, inputs, resources
        self.lookups = 0
        """At most how often this refresh asks it for rows."""

    @abstractmethod
    def build(self, *inputs: pl.LazyFrame) -> pl.LazyFrame:
        """All its rows, from all those of its inputs, each with the weight 1. It starts its state."""

    @abstractmethod
    def change(self, *changes: Spool) -> Spool:
        """How its rows changed. It brings its state up to date."""

    @abstractmethod
    def find(self, wanted: Wanted) -> pl.LazyFrame:
        """Some of its rows, as they are after the change."""

    def asks(self, changed: Sequence[bool]) -> list[int]:
        """At most how often it asks each input for rows, given which of them changed."""
        return [self.lookups for _ in self.inputs]

    def fetch(self, wanted: Wanted) -> Spool:
        return self.spooled(() if wanted.is_nothing else self.find(wanted).collect_batches())

    def spooled(self, frames: Iterable[pl.DataFrame]) -> Spool:
        return Spool({**self.node.schema, WEIGHT: pl.Int64()}, frames)

    def empty(self) -> pl.DataFrame:
        return pl.DataFrame(schema={**self.node.schema, WEIGHT: pl.Int64()})

    def tidy(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.select(*map(col, self.node.schema), WEIGHT)

    def stored(self, keys: Sequence[str], schema: Mapping[str, pl.DataType], part: str = "") -> Stored:
        return Stored(self.resources, self.node.digest + part, keys, schema)

    def looked_up(self, input: "Operator[Any]", wanted: Wanted, advice: str | None = None) -> Spool:
        """Rows of an input. If that takes most of a table, the refresh says so."""
        tables = list(self.resources.inputs.values())
        before = [each.source.meter.rows for each in tables]
        rows = input.fetch(wanted)
        for table, earlier in zip(tables, before, strict=True):
            if (read := table.source.meter.rows - earlier) and is_most(read, table, tables):
                keys = listed_keys(key.meta.output_name() for key in wanted.keys)
                which = f"the rows with the changed values of ({keys})" if keys else "its rows"
                self.resources.costs.append(
                    f"Its `{self.node.step}` read most of the input `{table.source.name}` ({read:,} rows) "
                    f"to find {which}. {advice or _advice(input.node, wanted, table)}".strip()
                )
        return rows


def _advice(node: Node, wanted: Wanted, table: InputRows) -> str:
    name, origins = table.source.name, column_origins(Plan(node, sorted(used_columns(*wanted.keys)), ()))
    columns = sorted({column for each in origins.values() for source, column in each if source == name})
    if not columns:
        return "To avoid that, aggregate it before this step."
    if columns == sorted(table.state.metadata.primary_key) and table.row_count >= FEWEST_ROWS:
        return f"To read less, give `{name}` key_index=True."
    return (
        f"If few of them change at a time, cluster or partition `{name}` by ({listed_keys(columns)}). "
        "Otherwise give the lake a `cache_dir`, or first reduce the input with sums, counts, `min` and `max`."
    )


def is_most(rows: int, table: InputRows, tables: Sequence[InputRows]) -> bool:
    """A tiny table is not worth a word, nor is a small one beside a large one."""
    total = sum(each.row_count for each in tables)
    return rows > max(table.row_count / 2, min(total / 4, _MANY_ROWS), _FEW_ROWS)


def listed_keys(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(shown, names)))


def check_present(rows: pl.DataFrame) -> pl.DataFrame:
    if (rows[WEIGHT] < 0).any():
        raise GapError("a part of its query gave other rows than it did before.")
    return rows
