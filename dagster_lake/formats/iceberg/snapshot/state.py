"""The table at one snapshot."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import compress

import polars as pl
import pyarrow as pa

from dagster_lake.formats.iceberg.metadata.manifest_schemas import DATA, EQUALITY_DELETES
from dagster_lake.formats.iceberg.metadata.manifests import Entry, Manifests
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.snapshots import order_of, records_at
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata, damaged
from dagster_lake.formats.iceberg.snapshot.bounds import file_bounds, manifest_bounds
from dagster_lake.formats.iceberg.snapshot.deletes import DeleteIndex
from dagster_lake.formats.iceberg.snapshot.slices import IcebergSlice, SliceContext, iceberg_slice
from dagster_lake.model.capabilities import (
    ListedFile,
    SupportsEqualityDeletes,
    SupportsManifests,
    SupportsSchemaIds,
    files_of,
)
from dagster_lake.model.commit import Records
from dagster_lake.model.file_slice import FileSlice
from dagster_lake.model.format import NO_VERSION, TableState
from dagster_lake.model.schema import FieldPath
from dagster_lake.model.statistics import Bounds
from dagster_lake.storage.parallel import fetched_property


class IcebergState(SupportsEqualityDeletes, SupportsManifests, SupportsSchemaIds):
    def __init__(
        self, reader: Manifests, metadata: IcebergMetadata, snapshot: Json | None, *, is_head: bool
    ) -> None:
        """The head has the table's current schema, which may be newer than its snapshot."""
        self.reader = reader
        self.native = metadata
        self.snapshot = snapshot
        self.table_id = metadata.json.get("table-uuid") or metadata.json["location"]
        self.version = snapshot["snapshot-id"] if snapshot else NO_VERSION
        self.order = order_of(metadata, snapshot)
        own = None if is_head or snapshot is None else snapshot.get("schema-id")
        self.schema_id = (
            own if own is not None and metadata.schema_json(own) else metadata.json["current-schema-id"]
        )
        self.metadata = metadata.table_metadata(self.schema_id)
        self.outlives_expiry = any(ref["snapshot-id"] == self.version for ref in metadata.refs.values())

    @cached_property
    def records(self) -> Records:  # type: ignore[override]
        def rows_at(snapshot: Json) -> int:
            return IcebergState(self.reader, self.native, snapshot, is_head=False).row_count()

        return records_at(self.reader, self.native, self.snapshot, rows_at)

    @fetched_property
    def manifests(self) -> list[Json]:
        listed = self.reader.of(self.snapshot)
        total = int((self.snapshot or {}).get("summary", {}).get("total-data-files", 0))
        if total > 0 and not listed:  # An Avro file that is cut after its header is still valid.
            raise damaged(str(self.snapshot and self.snapshot.get("manifest-list")), "it lists no manifest")
        return listed

    @cached_property
    def data(self) -> list[Entry]:
        entries = self._entries(self.manifests)  # Those of the deletes are fetched at the same time.
        return sorted((each for each in entries if each.content == DATA), key=lambda each: each.sequence)

    @cached_property
    def deletes(self) -> list[Entry]:
        return self._entries([each for each in self.manifests if each.get("content")])

    @cached_property
    def delete_index(self) -> DeleteIndex:
        specs = self.native.specs.items()
        return DeleteIndex(
            self.deletes, {n for n, spec in specs if all(f.transform.name == "void" for f in spec)}
        )

    def earlier_schema(self, schema_id: int) -> pa.Schema | None:
        return self.native.schema(schema_id) if self.native.schema_json(schema_id) else None

    def has_idle_deletes(self) -> bool:
        busy = {
            each.id
            for file_slice in self.slices()
            if file_slice.has_logs
            for each in iceberg_slice(file_slice).deletes
        }
        return any(each.content == EQUALITY_DELETES and each.id not in busy for each in self.deletes)

    def slice_index(self) -> pl.DataFrame:
        rows = [(each.path, each.size, each.rows, each.dead_rows) for each in self.slices()]
        return pl.DataFrame(
            rows, {"path": pl.String, "size": pl.Int64, "rows": pl.Int64, "dead_rows": pl.Int64}, orient="row"
        )

    def file_tree(self) -> Iterator[ListedFile]:
        local, listed = self.reader.files.local, defaultdict[str, list[FileSlice]](list)
        for file_slice in self.slices():
            listed[iceberg_slice(file_slice).entry.manifest].append(file_slice)
        yield ListedFile(0, "metadata", local(self.native.path))
        if self.snapshot and "manifest-list" in self.snapshot:
            yield ListedFile(1, "manifest list", local(self.snapshot["manifest-list"]))
        for each in self.manifests:
            kind = "delete manifest" if each.get("content") else "manifest"
            yield ListedFile(2, kind, local(each["manifest_path"]), each.get("manifest_length"))
            for file_slice in listed[each["manifest_path"]]:
                yield from files_of(file_slice, 3)

    def narrowed(self, paths: Sequence[FieldPath], may_match: Callable[[Bounds], pl.Series]) -> TableState:
        keep = may_match(manifest_bounds(self.native, self.metadata.schema, self.manifests, paths))
        return self if keep.all() else self.with_manifests(list(compress(self.manifests, keep)))

    def with_manifests(self, manifests: list[Json]) -> "IcebergState":
        part = copy(self)
        for cached in ("data", "deletes", "delete_index"):
            vars(part).pop(cached, None)
        part.manifests = manifests
        return part

    def bounds(self, paths: Sequence[FieldPath]) -> Bounds:
        return file_bounds(self.native, self.metadata.schema, self.data, paths)

    def slices(self, chosen: pl.Series | None = None) -> list[FileSlice]:
        return self.slices_of(self.data if chosen is None else list(compress(self.data, chosen)))

    def slices_of(self, entries: Sequence[Entry]) -> list[FileSlice]:
        if not entries:
            return []
        context, files = SliceContext.of(self.native, entries, self.deletes), self.reader.files
        return [
            IcebergSlice(
                path=files.local(entry.path),
                size=entry.file["file_size_in_bytes"],
                rows=entry.file["record_count"],
                partition=entry.partition_key,
                mask_id=" ".join(sorted(each.id for each in deletes)) or None,
                files=files,
                entry=entry,
                deletes=deletes,
                context=context,
            )
            for entry in entries
            for deletes in [self.delete_index.applying_to(entry)]
        ]

    def _entries(self, manifests: list[Json]) -> list[Entry]:
        """Writers list the newest manifest first."""
        return [entry for entries in self.reader.entries(manifests[::-1], self.native) for entry in entries]


def iceberg_state(state: TableState) -> IcebergState:
    assert isinstance(state, IcebergState)
    return state
