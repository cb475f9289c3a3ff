"""The table at one version: the log's actions, reconciled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from dagster_lake.formats.delta.actions import Action, Actions, damaged_log, file_frame
from dagster_lake.formats.delta.listing import commit_path
from dagster_lake.formats.delta.metadata import Metadata
from dagster_lake.formats.delta.partitions import parse_partitions
from dagster_lake.formats.delta.protocol import Protocol
from dagster_lake.formats.delta.records import read_records
from dagster_lake.formats.delta.slices import make_slices
from dagster_lake.formats.delta.statistics_reader import ROW_COUNT, read_bounds
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import FieldPath
from dagster_lake.model.slice import Slice
from dagster_lake.model.statistics import Bounds, constant_bounds
from dagster_lake.storage.store import Store


@dataclass(frozen=True)
class Replay:
    """What is left of the actions up to some version."""

    metadata: Action | None = None
    protocol: Action | None = None
    transactions: Mapping[str, Action] = field(default_factory=dict)
    domains: Mapping[str, Action] = field(default_factory=dict)
    adds: pl.DataFrame = field(default_factory=lambda: file_frame("add", []))
    removes: pl.DataFrame = field(default_factory=lambda: file_frame("remove", []))

    def after(self, commits: Iterable[Actions]) -> "Replay":
        metadata, protocol = self.metadata, self.protocol
        transactions, domains = dict(self.transactions), dict(self.domains)
        files: dict[str, list[Action]] = {"add": [], "remove": []}
        steps: dict[str, list[int]] = {"add": [], "remove": []}
        for step, actions in enumerate(commits, start=1):
            metadata = actions.get("metaData", [metadata])[-1]
            protocol = actions.get("protocol", [protocol])[-1]
            transactions |= {action["appId"]: action for action in actions.get("txn", ())}
            domains |= {action["domain"]: action for action in actions.get("domainMetadata", ())}
            for kind in files:
                files[kind] += actions.get(kind, ())
                steps[kind] += [step] * len(actions.get(kind, ()))

        def extended(kind: str, before: pl.DataFrame, key: list[str]) -> pl.DataFrame:
            before = before.with_columns(step=pl.lit(0, pl.Int64))
            if not files[kind]:
                return before
            new = file_frame(kind, files[kind]).with_columns(step=pl.Series(steps[kind], dtype=pl.Int64))
            return pl.concat([before, new]).unique(key, keep="last", maintain_order=True)

        # A logical file is a path with a vector. Its newest action stands, and a path is added only once.
        logical = ["file", "mask_id"]
        adds, removes = extended("add", self.adds, ["file"]), extended("remove", self.removes, logical)

        def outlasting(own: pl.DataFrame, other: pl.DataFrame, is_beaten: pl.Expr) -> pl.DataFrame:
            if own.is_empty() or other.is_empty():
                return own.drop("step")
            rivals = other.select(*logical, rival="step")
            joined = own.join(rivals, on=logical, how="left", nulls_equal=True, maintain_order="left")
            return joined.remove(is_beaten).drop("step", "rival")

        return Replay(
            metadata,
            protocol,
            transactions,
            {name: action for name, action in domains.items() if not action.get("removed")},
            outlasting(adds, removes, pl.col("rival") > pl.col("step")),
            outlasting(removes, adds, pl.col("rival") >= pl.col("step")),
        )


class DeltaState(TableState):
    def __init__(self, store: Store, version: int, replay: Replay) -> None:
        if replay.metadata is None or replay.protocol is None:
            raise damaged_log(commit_path(version), "no metadata or protocol comes before it")
        self.store = store
        self.replay = replay
        self.metadata = Metadata(replay.metadata, Protocol(replay.protocol))
        self.table_id = replay.metadata["id"]
        self.version = self.order = version
        self.definition = self.metadata.definition
        self.records = read_records(replay.transactions.values())

    @cached_property
    def files(self) -> pl.DataFrame:
        # A new deletion vector moves a file to the end of the log, but keeps its time.
        return self.replay.adds.sort("modificationTime", maintain_order=True)

    def slice_index(self) -> pl.DataFrame:
        dead = pl.col("deletionVector").struct["cardinality"].fill_null(0)
        return self.files.select(path="file", size="size", rows=ROW_COUNT, dead_rows=dead)

    def bounds(self, paths: Sequence[FieldPath]) -> Bounds:
        measured = [path for path in paths if path[0] not in self.definition.partition_by]
        found = (
            read_bounds(self.files["stats"], self.definition.schema, measured).get_columns()
            if measured
            else []
        )
        for value in parse_partitions(self.files, self.definition) if len(measured) < len(paths) else ():
            found += constant_bounds(value)
        return Bounds(pl.DataFrame(found))

    def slices(self, chosen: pl.Series | None = None) -> list[Slice]:
        files = self.files if chosen is None else self.files.filter(chosen)
        return make_slices(self.store, files, self.definition)


def delta_state(state: TableState) -> DeltaState:
    assert isinstance(state, DeltaState)
    return state
