"""Turn file changes into the next commit file."""

import json
import re
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from urllib.parse import quote

import polars as pl

from dagster_lake.formats.delta.metadata import table as keys
from dagster_lake.formats.delta.metadata.actions import (
    COUNT_KEY,
    INFO_KEY,
    Action,
    as_action,
    serialize_actions,
)
from dagster_lake.formats.delta.metadata.deletion_vectors import vector_path, write_vectors
from dagster_lake.formats.delta.metadata.listing import LOG, Listing, commit_path
from dagster_lake.formats.delta.metadata.operations import spell_operation
from dagster_lake.formats.delta.metadata.partitions import spell_partitions
from dagster_lake.formats.delta.metadata.records import record_actions
from dagster_lake.formats.delta.metadata.statistics_writer import loosened, spell_new_statistics
from dagster_lake.formats.delta.snapshot.log import EPOCH, Log
from dagster_lake.formats.delta.snapshot.slices import action_of
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.formats.delta.write.context import DeltaWriteContext
from dagster_lake.model.commit import CommitInfo, FileChanges, NewFile, Operation
from dagster_lake.model.errors import StorageError
from dagster_lake.storage.parallel import started
from dagster_lake.storage.store import Entry

_ROW_TRACKING = "delta.rowTracking"


def publish(
    log: Log,
    base: DeltaState | None,
    context: DeltaWriteContext,
    changes: FileChanges,
    commit_info: CommitInfo,
) -> int | None:
    listing = log.seen(base.version) if base else log.refresh()
    root = _root(log, listing, base)
    if listing.head != (base.version if base else None) or (base and root is None):
        return None
    # Put-if-absent alone is not enough: while we worked, the next version may have come and been expired.
    guards = [each for each in {root, listing.commits.get(listing.head or 0)} if each]
    checks = [started(partial(_is_there, log, each), log.store.io_concurrency) for each in guards]

    version, now = base.version + 1 if base else 0, int(time.time() * 1000)
    info, header = _header(log, listing, base, context, changes, now)
    kept = [*changes.revived, *(each for each, _ in changes.masked)]
    adds = _new_files(changes.added, context, now) + [dict(action_of(each)) for each in kept]
    counts = [file.rows for file in changes.added] + [each.row_count() for each in kept]
    masks = {at: file.dead for at, file in enumerate(changes.added) if file.dead}
    masks |= enumerate((mask for _, mask in changes.masked), len(adds) - len(changes.masked))
    vectors = write_vectors(log.store, [mask for mask in masks.values() if mask])
    unused = iter(vectors)
    for at, mask in masks.items():
        adds[at]["deletionVector"] = next(unused) if mask else None
        adds[at]["stats"] = loosened(adds[at]["stats"], counts[at])
    domains = _assign_row_ids(adds, counts, base, context, version)
    removes = [
        action_of(file_slice) for file_slice in [*changes.removed, *(each for each, _ in changes.masked)]
    ]

    # A mirror may list a file anew. A commit cannot both add and remove one, and the new action replaces it.
    anew = {action["path"] for action in adds if not action.get("deletionVector")}
    removes = [action for action in removes if action["deletionVector"] or action["path"] not in anew]

    changed = {"dataChange": changes.changes_rows}
    removal = {**changed, "deletionTimestamp": now, "extendedFileMetadata": True}
    actions = [
        *header,
        *(("txn", action) for action in record_actions(changes.records, now)),
        *(("domainMetadata", action) for action in domains),
        *(("remove", as_action("remove", action | removal)) for action in removes),
        *(("add", as_action("add", action | changed)) for action in adds),
        *(("cdc", action) for action in _change_files(changes.change_files, context)),
    ]
    info |= {INFO_KEY: commit_info.model_dump(exclude_none=True), COUNT_KEY: len(actions) + 1}
    content = serialize_actions([("commitInfo", info), *actions])
    if all(check() for check in checks) or _is_still_head(log, listing, base):
        stored = log.store.claim(commit_path(version), content)
        if stored in (content, None):
            _check_not_overtaken(log, version, root, context.native.action["id"])
        if stored == content:
            log.wrote(commit_path(version), len(content))
            return version
    log.store.delete(filter(None, map(vector_path, vectors[:1])))
    return None


def _root(log: Log, listing: Listing, base: DeltaState | None) -> Entry | None:
    """None unless the listing's newest version is `base`."""
    if base and listing.head == base.version and log.state(listing, base.version).table_id == base.table_id:
        return listing.root_of(base.version)
    return None


def _is_there(log: Log, entry: Entry) -> bool:
    return entry.is_same(log.store.entry(f"{LOG}/{entry.name}"))


def _is_still_head(log: Log, seen: Listing, base: DeltaState | None) -> bool:
    """A table that is put back from a backup can come to the same version by other commits."""
    now, before = log.refresh(), seen.commits.get(seen.head or 0)
    is_same = before is None or before.is_same(now.commits.get(seen.head or 0))
    return is_same and _root(log, now, base) is not None


def _check_not_overtaken(log: Log, version: int, root: Entry | None, table_id: str) -> None:
    """A put that stalls can land on a name that was taken and expired meanwhile. The root went before it."""
    if root:
        is_overtaken = not _is_there(log, root) and log.listing().oldest > version
    else:
        is_overtaken = (head := log.latest()) is not None and head.table_id != table_id
    if is_overtaken:
        log.store.delete([commit_path(version)])
        raise StorageError(f"version {version} was expired while it was being written.")


def _header(
    log: Log,
    listing: Listing,
    base: DeltaState | None,
    context: DeltaWriteContext,
    changes: FileChanges,
    now: int,
) -> tuple[Action, list[tuple[str, Action]]]:
    """The `commitInfo`, and the actions that change the protocol and the metadata."""
    metadata, action = context.native, context.native.action
    info = {
        "timestamp": now,
        **spell_operation(changes.operation),
        "readVersion": base.version if base else None,
        "isolationLevel": "Serializable",
        "isBlindAppend": changes.operation is Operation.APPEND and not changes.records,
        "engineInfo": "dagster-lake",
    }
    if context.row_lineage:
        info["tags"] = {f"{_ROW_TRACKING}.preserved": "true"}
    if metadata.is_on("inCommitTimestamp"):
        stamp = now
        if base and base.version in listing.commits:
            previous = (log.commit(listing, base.version).timestamp - EPOCH) // timedelta(milliseconds=1)
            stamp = max(now, previous + 1)
        info = {"inCommitTimestamp": stamp, **info}
        if base and not base.native.is_on("inCommitTimestamp"):
            since = {
                keys.TIMESTAMPS_SINCE_VERSION: str(base.version + 1),
                keys.TIMESTAMPS_SINCE_TIME: str(stamp),
            }
            action = {**action, "configuration": metadata.configuration | since}
    header = []
    if base is None or metadata.protocol != base.native.protocol:
        header.append(("protocol", metadata.protocol.action))
    if context.is_changed:
        header.append(("metaData", action))
    return info, header


def _located(files: Sequence[NewFile], context: DeltaWriteContext) -> list[Action]:
    partitions = spell_partitions([file.partition for file in files], context.metadata)
    return [
        {"path": _as_uri(file.path), "partitionValues": values, "size": file.size}
        for file, values in zip(files, partitions, strict=True)
    ]


def _as_uri(path: str) -> str:
    path = path.removeprefix("file://")  # DuckDB takes a URL for a relative path.
    origin = found[0] if (found := re.match(r"\w+://[^/]*", path)) else ""
    return origin + quote(path.removeprefix(origin), safe="/=")


def _change_files(files: Sequence[NewFile], context: DeltaWriteContext) -> list[Action]:
    return [{**action, "dataChange": False} for action in _located(files, context)]


def _new_files(files: Sequence[NewFile], context: DeltaWriteContext, now: int) -> list[Action]:
    if not files:
        return []
    stats = spell_new_statistics(pl.concat(file.statistics for file in files), context.file_schema)
    located = zip(_located(files, context), stats, strict=True)
    return [{**action, "modificationTime": now, "stats": text} for action, text in located]


def _assign_row_ids(
    adds: list[Action],
    counts: Sequence[int],
    base: DeltaState | None,
    context: DeltaWriteContext,
    version: int,
) -> list[Action]:
    """Number the new files' rows in place, and return the action that moves the high-water mark."""
    metadata = context.native
    if (
        not adds
        or "rowTracking" not in metadata.protocol.features
        or metadata.flag("delta.rowTrackingSuspended")
    ):
        return []
    domain = base.replay.domains.get(_ROW_TRACKING) if base else None
    highest = json.loads(domain["configuration"])["rowIdHighWaterMark"] if domain else -1
    for action, rows in zip(adds, counts, strict=True):
        if action.get("baseRowId") is None:
            action |= {"baseRowId": highest + 1, "defaultRowCommitVersion": version}
            highest += rows
    mark = json.dumps({"rowIdHighWaterMark": highest})
    return [{"domain": _ROW_TRACKING, "configuration": mark, "removed": False}]
