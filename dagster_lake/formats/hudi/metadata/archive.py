"""Instants that have left the active timeline: in an LSM tree of Parquet files, or version 6's logs."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial

import pyarrow as pa
import pyarrow.parquet as pq

from dagster_lake.formats.hudi.metadata.avro import decode_metadata
from dagster_lake.formats.hudi.metadata.config import Config, damaged, delete_with_checksums, replace_file
from dagster_lake.formats.hudi.metadata.instants import CLEAN, REPLACE_COMMIT, Instant, Json
from dagster_lake.formats.hudi.metadata.log_blocks import BlockType, avro_records, split_blocks
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_reader import open_parquet
from dagster_lake.storage.store import Store

_POINTER, _MANIFEST = "_version_", "manifest_"
_FILES_A_LEVEL, _KEPT_MANIFESTS, _LARGEST_TO_MERGE = 10, 3, 32 * 2**20
_KEPT_FILES = 3
_SCHEMA = pa.schema(
    [
        *(pa.field(name, pa.string()) for name in ("instantTime", "completionTime", "action")),
        *(pa.field(name, pa.binary()) for name in ("metadata", "plan")),
        pa.field("version", pa.int32(), nullable=False),
    ]
)
_LEGACY_FIELDS = {REPLACE_COMMIT: "hoodieReplaceCommitMetadata", CLEAN: "hoodieCleanMetadata"}


def read_archive(store: Store, config: Config) -> list[Instant]:
    folder = config.archive_folder
    if config.version < 8:
        return list(_legacy_instants(store, folder))
    return [each for name in _manifest(store, folder)[1] for each in _instants(store, f"{folder}/{name}")]


def newest_archived(store: Store, config: Config) -> str:
    """No archived instant is later."""
    names = (re.fullmatch(r"\d+_(\d+)_\d\.parquet", name) for name in store.names(config.archive_folder))
    return max((found[1] for found in names if found), default="")


def archive_instants(store: Store, config: Config, instants: Sequence[Instant], *, trims: bool) -> None:
    """Under the table's lock. They are in both places until the end, and readers count them once.

    With `trims`, all but the newest few files of the archive go.
    """
    folder = config.archive_folder
    number, files = _manifest(store, folder)
    known = {(each.time, each.action) for each in read_archive(store, config)}

    def row(each: Instant) -> tuple[object, ...]:
        outcome, plan = store.read_immutable(each.files[-1]), store.read_immutable(each.files[0])
        return each.time, each.completion, each.action, outcome, plan or None, 1

    new = (each for each in instants if (each.time, each.action) not in known)
    rows = list(ordered_map(row, new, store.io_concurrency))
    if rows:
        files |= _write(store, folder, pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA), 0)
        if trims:
            files = dict(sorted(files.items(), key=lambda file: file[0].split("_")[1])[-_KEPT_FILES:])
        for level in range(9):
            full = [
                n for n, size in files.items() if n.endswith(f"_{level}.parquet") and size < _LARGEST_TO_MERGE
            ]
            if len(full) >= _FILES_A_LEVEL:
                merged = pa.concat_tables(_rows(store, f"{folder}/{name}").cast(_SCHEMA) for name in full)
                files = {name: size for name, size in files.items() if name not in full}
                files |= _write(store, folder, merged, level + 1)
        listed = [{"fileName": name, "fileLen": size} for name, size in files.items()]
        replace_file(store, f"{folder}/{_MANIFEST}{number + 1}", json.dumps({"files": listed}).encode())
        replace_file(store, f"{folder}/{_POINTER}", str(number + 1).encode())
        _drop_superseded(store, folder, number + 1)
    # The completed files last, or a crash would leave an instant that looks unfinished.
    delete_with_checksums(store, [file for each in instants for file in each.files[:-1]])
    for each in instants:  # Oldest first, since readers take the files of a commit in a gap for uncommitted.
        delete_with_checksums(store, each.files[-1:])


def _manifest(store: Store, folder: str, number: int | None = None) -> tuple[int, dict[str, int]]:
    if number is None:
        names = store.names(folder)
        number = max(_manifest_numbers(names), default=0)
        if _POINTER in names and (pointed := store.read(f"{folder}/{_POINTER}")).isdigit():
            number = int(pointed)
    if not number:
        return 0, {}
    path = f"{folder}/{_MANIFEST}{number}"
    listed = decode_metadata(store.read(path), path).get("files", ())
    return number, {each["fileName"]: each["fileLen"] for each in listed}


def _manifest_numbers(names: Sequence[str]) -> list[int]:
    return [int(found[1]) for name in names if (found := re.fullmatch(rf"{_MANIFEST}(\d+)", name))]


def _rows(store: Store, path: str, names: Sequence[str] = _SCHEMA.names) -> pa.Table:
    with open_parquet(store, path) as file:
        return file.read(columns=names, use_threads=False)


def _instants(store: Store, path: str) -> Iterator[Instant]:
    contents = cache(lambda: _rows(store, path, ["metadata"])["metadata"])

    def metadata(index: int) -> Json:
        return decode_metadata(contents()[index].as_py() or b"", path)

    for index, row in enumerate(_rows(store, path, _SCHEMA.names[:3]).to_pylist()):
        time = row["instantTime"]
        yield Instant(
            time, row["action"], "completed", row["completionTime"] or time, partial(metadata, index)
        )


def _legacy_instants(store: Store, folder: str) -> Iterator[Instant]:
    for name in store.names(folder):
        if not name.startswith(".commits_.archive."):
            continue
        path = f"{folder}/{name}"
        for block in split_blocks(store.read(path), path):
            if block.type != BlockType.AVRO:
                raise damaged(path, "a block is corrupt")
            for entry in avro_records(block):
                if entry.get("actionState", "COMPLETED") == "COMPLETED":
                    time, action = entry["commitTime"], entry["actionType"]
                    metadata = entry.get(_LEGACY_FIELDS.get(action, "hoodieCommitMetadata")) or {}
                    yield Instant(time, action, "completed", time, metadata.copy)


def _write(store: Store, folder: str, rows: pa.Table, level: int) -> dict[str, int]:
    times, content = rows["instantTime"].to_pylist(), io.BytesIO()
    pq.write_table(rows.sort_by("instantTime"), content, compression="gzip", store_schema=False)
    name = f"{min(times)}_{max(rows['completionTime'].to_pylist())}_{level}.parquet"
    replace_file(store, f"{folder}/{name}", content.getvalue())
    return {name: content.tell()}


def _drop_superseded(store: Store, folder: str, newest: int) -> None:
    """A few manifests stay, for readers that are on their way."""
    names = store.names(folder)
    kept = [number for number in _manifest_numbers(names) if newest - _KEPT_MANIFESTS < number <= newest]
    needed = {
        name for number in kept for name in (f"{_MANIFEST}{number}", *_manifest(store, folder, number)[1])
    }
    ours = (name for name in names if re.fullmatch(rf"{_MANIFEST}\d+|\d+_\d+_\d\.parquet", name))
    store.delete(f"{folder}/{name}" for name in ours if name not in needed)
