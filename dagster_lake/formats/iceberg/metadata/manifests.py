"""Read the manifests of snapshots, finding each file where it now is."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from pyarrow import types

from dagster_lake.formats.iceberg.metadata.avro import read_entries, read_records
from dagster_lake.formats.iceberg.metadata.entry_columns import EntryColumns
from dagster_lake.formats.iceberg.metadata.manifest_schemas import DATA, DELETED, ENTRY_NAMES, LIST_NAMES
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata, damaged
from dagster_lake.formats.iceberg.metadata.values import Raw
from dagster_lake.storage.avro.files import uncollected
from dagster_lake.storage.clients.paths import canonical, has_drive
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Store

_FILE_PATH = 2147483546


@dataclass(frozen=True)
class Files:
    """A table's folder, and the location that its metadata records."""

    store: Store
    location: str

    def local(self, path: str) -> str:
        """Under the recorded location means in the folder, wherever that has been moved."""
        root, rest = _bare_path(self.location).rstrip("/"), _bare_path(path)
        return rest[len(root) :].lstrip("/") if rest.startswith(f"{root}/") else path

    def recorded(self, path: str) -> str:
        return path if "://" in path else f"{self.location.rstrip('/')}/{path}"

    @property
    def is_moved(self) -> bool:
        return self.store.inside(self.recorded("metadata")) != "metadata"


@dataclass(frozen=True, eq=False)
class Entry:
    """A live data or delete file, with what it inherits from its manifest filled in."""

    file: Json
    spec_id: int
    snapshot_id: int
    sequence: int
    file_sequence: int | None
    partition: dict[int, Raw]
    manifest: str = ""
    metrics_at: tuple[EntryColumns, int] | None = None
    """Where its metrics are, unless `file` has them."""

    def __getstate__(self) -> Json:
        """A worker is not sent the whole manifest."""
        return vars(self) | {"file": self.with_metrics(), "metrics_at": None}

    @property
    def path(self) -> str:
        return self.file["file_path"]

    @property
    def content(self) -> int:
        return self.file.get("content") or DATA

    @property
    def is_vector(self) -> bool:
        return self.file.get("content_offset") is not None

    @cached_property
    def id(self) -> str:
        """Several vectors share one file."""
        return f"{self.path}@{self.file['content_offset']}" if self.is_vector else self.path

    @cached_property
    def partition_key(self) -> tuple[int, str]:
        return self.spec_id, repr(list(self.partition.values()))

    @cached_property
    def only_for(self) -> str | None:
        """The one data file that a position delete file is about, if it is about only one."""
        low, high = (self.metric(side, _FILE_PATH) for side in ("lower_bounds", "upper_bounds"))
        return self.file.get("referenced_data_file") or (low.decode() if low and low == high else None)

    def with_metrics(self) -> Json:
        return self.file | self.metrics_at[0].metrics(self.metrics_at[1]) if self.metrics_at else self.file

    def metric(self, name: str, field_id: int) -> Raw:
        if self.metrics_at:
            return self.metrics_at[0].metric(self.metrics_at[1], name, field_id)
        return next((pair["value"] for pair in self.file.get(name) or () if pair["key"] == field_id), None)


class Manifests:
    """They never change, so each is read once."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._list = lru_cache(maxsize=256)(partial(_read_list, files))
        self._entries: dict[tuple[str, int | None], list[Entry]] = {}

    def __reduce__(self) -> tuple[type, tuple[Files]]:
        return Manifests, (self.files,)

    def of(self, snapshot: Json | None) -> list[Json]:
        if snapshot is None:
            return []
        if "manifest-list" in snapshot:
            return self._list(snapshot["manifest-list"])
        return [
            {"manifest_path": path, "added_snapshot_id": snapshot["snapshot-id"]}
            for path in snapshot["manifests"]
        ]

    def entries(self, manifests: list[Json], metadata: IcebergMetadata) -> list[list[Entry]]:
        keys = [(manifest["manifest_path"], manifest.get("first_row_id")) for manifest in manifests]
        known = self._entries if len(self._entries) < 2 * len(keys) + 1000 else {}
        missing = {key: manifest for key, manifest in zip(keys, manifests, strict=True) if key not in known}
        read = ordered_map(
            lambda manifest: self._read_entries(manifest, metadata),
            missing.values(),
            self.files.store.io_concurrency,
        )
        with uncollected():
            self._entries = known = known | dict(zip(missing, read, strict=True))
        return [known[key] for key in keys]

    def _read_entries(self, manifest: Json, metadata: IcebergMetadata) -> list[Entry]:
        path = self.files.local(manifest["manifest_path"])
        records, columns, header = read_entries(self.files.store.read_immutable(path), path, ENTRY_NAMES)
        counts = [manifest.get(f"{status}_files_count") for status in ("added", "existing")]
        live = [(row, each) for row, each in enumerate(records) if each["status"] != DELETED]
        if None not in counts and len(live) < sum(filter(None, counts)):
            raise damaged(path, f"it ends after {len(live)} files")
        spec_id = manifest.get("partition_spec_id", int(header.get("partition-spec-id", 0)))
        spec = metadata.specs[spec_id]
        decimals = {
            each.id
            for each in spec
            if each.transform.name in {"identity", "truncate"}
            and types.is_decimal(metadata.find_field(each.source_id)[2].type)
        }
        inherited, next_row_id, entries = (
            manifest.get("sequence_number") or 0,
            manifest.get("first_row_id"),
            [],
        )
        for row, each in live:
            file, own_sequence = each["data_file"], each.get("sequence_number")
            if next_row_id is not None and file.get("first_row_id") is None:
                file["first_row_id"] = next_row_id
                next_row_id += file["record_count"]
            held = file["partition"]
            values = (
                [held.get(field.key) for field in spec]
                if held.keys() >= {f.key for f in spec}
                else held.values()
            )
            partition = {
                field.id: int.from_bytes(value, signed=True)
                if field.id in decimals and value is not None
                else value
                for field, value in zip(spec, values, strict=False)
            }
            file_sequence = each.get("file_sequence_number")
            entries.append(
                Entry(
                    file,
                    spec_id,
                    each.get("snapshot_id") or manifest["added_snapshot_id"],
                    inherited if own_sequence is None else own_sequence,
                    inherited if file_sequence is None and own_sequence is None else file_sequence,
                    partition,
                    manifest["manifest_path"],
                    (columns, row) if columns else None,
                )
            )
        return entries


def _read_list(files: Files, path: str) -> list[Json]:
    path = files.local(path)
    return read_records(files.store.read_immutable(path), path, LIST_NAMES)


def _bare_path(path: str) -> str:
    bare = re.sub(r"^(file:/*(?=/)|file:|\./|s3[an]?:|abfss?:)", "", canonical(path))
    return bare.lstrip("/").replace("\\", "/") if has_drive(bare.lstrip("/")) else bare
