"""Apache Iceberg behind the format interface."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import compress, count
from typing import Any, Self

from dagster_lake.formats.iceberg.maintenance.expire import unreachable_files, without_expired
from dagster_lake.formats.iceberg.maintenance.orphans import check_folder_is_unshared, unreached_files
from dagster_lake.formats.iceberg.metadata.attachments import (
    attached_paths,
    spent_state,
    unattached_state,
    with_attachments,
)
from dagster_lake.formats.iceberg.metadata.manifests import Files, Manifests
from dagster_lake.formats.iceberg.metadata.pointers import METADATA_FILE, FolderPointer, Pointer
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.snapshots import INFO, commit_of, is_first, moment, order_of
from dagster_lake.formats.iceberg.metadata.table import (
    DEFAULTED,
    DELETE_AFTER_COMMIT,
    RECORDS,
    IcebergMetadata,
)
from dagster_lake.formats.iceberg.snapshot.changed_files import changed_files
from dagster_lake.formats.iceberg.snapshot.state import IcebergState, iceberg_state
from dagster_lake.formats.iceberg.write.add_files import for_added_files
from dagster_lake.formats.iceberg.write.context import IcebergWriteContext, iceberg_write_context
from dagster_lake.formats.iceberg.write.evolution import blank_metadata, evolve_metadata
from dagster_lake.formats.iceberg.write.places import Places
from dagster_lake.formats.iceberg.write.publish import with_snapshot
from dagster_lake.formats.located import LocatedFormat
from dagster_lake.model.capabilities import (
    SupportsAddFiles,
    SupportsAttachments,
    SupportsRecovery,
    SupportsRefs,
)
from dagster_lake.model.commit import Commit, CommitFiles, CommitInfo, FileChanges, Operation
from dagster_lake.model.errors import (
    CommitUnknownError,
    ConflictError,
    GapError,
    InputError,
    MissingFileError,
    RefusedError,
    StorageError,
    TableNotFoundError,
    UnsupportedError,
    VersionNotFoundError,
)
from dagster_lake.model.format import NO_VERSION, Retention, TableState, WriteContext
from dagster_lake.model.table_metadata import MIRROR_OF, TableMetadata
from dagster_lake.model.workers import Workers
from dagster_lake.storage.best_effort import LEFT_BEHIND, best_effort
from dagster_lake.storage.commit_lease import COMMIT_TIMEOUT, CommitLease
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.store import Store


class IcebergFormat(LocatedFormat, SupportsAddFiles, SupportsAttachments, SupportsRecovery, SupportsRefs):
    name = "iceberg"
    icon = "iceberg"
    folder = "metadata"

    def __init__(self, store: Store | Pointer) -> None:
        self._pointer = FolderPointer(store) if isinstance(store, Store) else store
        self._manifests: Manifests | None = None
        self._head: IcebergState | None = None

    @classmethod
    def at_file(cls, uri: str, storage_options: Mapping[str, Any] | None) -> Self | None:
        """If `uri` names a metadata file."""
        folder, found, name = uri.rpartition("/metadata/")
        if not found or not METADATA_FILE.fullmatch(name):
            return None
        return cls(FolderPointer(Store(folder, storage_options), f"metadata/{name}"))

    @classmethod
    def in_catalog(
        cls,
        catalog: Mapping[str, str],
        name: Sequence[str],
        location: str | None,
        storage_options: Mapping[str, Any],
    ) -> Self:
        from dagster_lake.formats.iceberg.metadata.catalog import (
            CatalogPointer,  # PyIceberg is slow to import.
        )

        pointer = CatalogPointer(catalog, name, location, storage_options)
        table = cls(pointer)
        table.catalog_name = pointer.label
        return table

    @property
    def store(self) -> Store:
        return self._pointer.store

    def exists(self) -> bool:
        return isinstance(self._pointer, FolderPointer) and self._pointer.exists()

    def latest(self) -> TableState | None:
        return self._head_of(self._pointer.load())

    def current(self) -> TableState | None:
        return self._head_of(self._pointer.seen())

    def _head_of(self, metadata: IcebergMetadata | None) -> TableState | None:
        if metadata is None:
            return None
        if (head := self._head) is None or head.native is not metadata:
            self._head = head = IcebergState(self._reader(metadata), metadata, metadata.current, is_head=True)
        return head

    def state(self, version: int) -> TableState:
        metadata = self._metadata_with(version)
        line = [] if version in metadata.snapshots else list(metadata.ancestry(metadata.current))
        if version not in metadata.snapshots and (version != NO_VERSION or (line and not is_first(line[-1]))):
            raise VersionNotFoundError(
                f"version {version} has expired or never existed. {_available(metadata)}"
            )
        return IcebergState(self._reader(metadata), metadata, metadata.snapshots.get(version), is_head=False)

    def order_now(self, version: int, stored: int) -> int:
        """In format version 1 it depends on the ancestors' times, and those expire."""
        if stored >= 0 or version not in (metadata := self._metadata_with(version)).snapshots:
            return stored
        return order_of(metadata, metadata.snapshots[version])

    def version_at(self, timestamp: datetime) -> int:
        metadata = self._pointer.seen() or self._metadata()
        log = metadata.json.get("snapshot-log") or list(metadata.ancestry(metadata.current))[::-1]
        times = (max(each["timestamp-ms"], metadata.times.get(each["snapshot-id"], 0)) for each in log)
        if not (earlier := list(compress(log, (moment(time) <= timestamp for time in times)))):
            raise VersionNotFoundError(
                f"no version is as old as {timestamp.isoformat()}. {_available(metadata)}"
            )
        return earlier[-1]["snapshot-id"]

    def named_versions(self) -> dict[str, int]:
        return {name: ref["snapshot-id"] for name, ref in self._metadata().refs.items()}

    def set_tag(self, name: str, version: int | None) -> None:
        def tagged(metadata: IcebergMetadata) -> Json:
            held = metadata.refs.get(name, {})
            if name == "main" or held.get("type") == "branch":
                raise InputError(f"{name!r} is a branch, not a tag. Choose another name.")
            if version is not None and (
                version not in metadata.snapshots or held.get("snapshot-id", version) != version
            ):
                raise InputError(
                    f"the tag {name!r} names another version, or {version} is none. Drop the tag first."
                )
            own = {} if version is None else {name: {**held, "snapshot-id": version, "type": "tag"}}
            return metadata.json | {"refs": {n: ref for n, ref in metadata.refs.items() if n != name} | own}

        self._swap(tagged)

    def commits(self, until: TableState) -> Iterator[Commit]:
        state = iceberg_state(until)
        return (commit_of(state.reader, state.native, each) for each in state.native.ancestry(state.snapshot))

    def commit_files(self, since: int | None, until: TableState) -> list[CommitFiles]:
        state = iceberg_state(until)
        metadata, line = state.native, list(state.native.ancestry(state.snapshot))[::-1]
        versions = [snapshot["snapshot-id"] for snapshot in line]
        if since in versions:
            start = versions.index(since) + 1
        elif since in (None, NO_VERSION) and (not line or is_first(line[0])):
            start = 0
        else:
            raise GapError(
                f"version {since or 'zero'} has expired, or was rolled back and does not lead to version "
                f"{until.version}. {_available(metadata)}"
            )
        states = [IcebergState(state.reader, metadata, each, is_head=False) for each in [None, *line][start:]]
        try:
            return changed_files(states)
        except MissingFileError as error:
            raise GapError(f"its changes cannot be read: {error.message}") from error

    def write_context(
        self, base: TableState | None, wanted: TableMetadata, *, keeps_files: bool
    ) -> WriteContext:
        if base is None:
            before = blank_metadata("" if self.catalog_name else self.store.url)
        else:
            before = iceberg_state(base).native
            self._check_writable(before)
        metadata = evolve_metadata(before, base.metadata if base else None, wanted, keeps_files=keeps_files)
        self._pointer.check_writable(metadata)
        is_placed = base is not None or not self.catalog_name
        places = Places.of(self._reader(metadata).files, metadata) if is_placed else Places()
        return iceberg_write_context(metadata, places, is_changed=metadata is not before)

    def publish(
        self,
        base: TableState | None,
        context: WriteContext,
        changes: FileChanges,
        info: CommitInfo,
        workers: Workers,
    ) -> int | None:
        assert isinstance(context, IcebergWriteContext)
        old = iceberg_state(base).native if base else None
        if changes.operation is Operation.CREATE:
            return NO_VERSION if self._pointer.swap(None, context.native.json) else None
        parent = (
            iceberg_state(base)
            if base
            else IcebergState(self._reader(context.native), context.native, None, is_head=True)
        )
        try:
            new, written = with_snapshot(parent, context, changes, info)
        except MissingFileError:
            if old is None or self._metadata().path == old.path:
                raise
            return None  # The base was superseded and expired while we worked.
        try:
            has_won = self._pointer.swap(old, new)
        except RefusedError:
            with best_effort(LEFT_BEHIND):
                self._discard_unless_landed(new, written)
            raise
        if has_won:
            self._drop_previous_files(old)
            return new["current-snapshot-id"]
        self._discard_unless_landed(new, written)
        return None

    def _discard_unless_landed(self, new: Json, written: Sequence[str]) -> None:
        """A catalog's client that retries can lose to its own first attempt."""
        if (now := self._pointer.load()) is None or new["current-snapshot-id"] not in now.snapshots:
            self.store.delete(written)

    def for_added_files(
        self, base: TableState | None, foreign: TableMetadata, hidden: Sequence[str], *, keeps_files: bool
    ) -> TableMetadata:
        return for_added_files(
            iceberg_state(base).native if base else None, foreign, hidden, keeps_files=keeps_files
        )

    def recover(self) -> None:
        self._pointer.recover()
        with best_effort("Another engine's removal of orphans may delete its state."):
            if (head := self.current()) and self.attachments() is not None:
                state = iceberg_state(head)
                # An earlier release named none.
                if sizes := unattached_state(state.reader.files, state.native, state.records):
                    self.attach(sizes)

    def attachments(self) -> Collection[str] | None:
        if (metadata := self._pointer.seen()) is None:
            return None
        if attached := attached_paths(metadata):
            return attached
        is_ours = {DEFAULTED, RECORDS} & metadata.properties.keys() or any(
            INFO in (each.get("summary") or {}) for each in metadata.snapshots.values()
        )
        return attached if is_ours else None

    def attach(self, paths: Collection[str], detached: Collection[str] = ()) -> None:
        if not self._pointer.takes_attachments:
            return
        sizes = self.store.sizes(paths)
        # We do not expire a table that we cannot write, and after a lost race a later run tries again.
        with suppress(UnsupportedError, ConflictError, CommitUnknownError):
            self._swap(lambda now: with_attachments(self._reader(now).files, now.json, sizes, detached))

    def retention(self, state: TableState) -> Retention:
        properties = iceberg_state(state).native.properties
        age, fewest = (
            properties.get(f"history.expire.{name}", "0")
            for name in ("max-snapshot-age-ms", "min-snapshots-to-keep")
        )
        if not age.isdigit() or not fewest.isdigit():
            raise InputError("its `history.expire` properties are not whole numbers. Correct them.")
        # A mirror has it for other engines. We delete nothing outside its folder.
        if properties.get("gc.enabled", "true").lower() != "true" and MIRROR_OF not in properties:
            raise UnsupportedError(
                "it has gc.enabled=false, as its files may be another table's. Do not expire it."
            )
        return Retention(timedelta(milliseconds=int(age)), int(fewest))

    def expire(self, min_retained: TableState, *, force: bool, dry_run: bool) -> Sequence[str]:
        snapshot, to_delete = iceberg_state(min_retained).snapshot, list[list[str]]()
        assert snapshot is not None

        def trimmed(metadata: IcebergMetadata) -> Json:
            after = without_expired(metadata, snapshot, 1 if force else self.retention(min_retained).versions)
            to_delete[:] = unreachable_files(self._reader(metadata), metadata, IcebergMetadata(after))
            if len(after["snapshots"]) == len(metadata.snapshots) or dry_run:
                return metadata.json
            files = self._reader(metadata).files
            return with_attachments(files, after, {}, spent_state(files, IcebergMetadata(after)))

        # The metadata goes first, so that no snapshot that an engine can see lacks a file.
        self._swap(trimmed)
        if not dry_run:
            self._pointer.recover()  # The hint must not name a file that goes.
        deleted = self.store.purge(to_delete[0], dry_run=dry_run)
        if not dry_run:
            self.store.delete(to_delete[1])
            self._drop_metadata_files(moment(snapshot["timestamp-ms"]))
        return deleted

    def orphans(self, paths: Sequence[str], before: datetime, *, dry_run: bool) -> Sequence[str]:
        current = self._metadata()
        if self.catalog_name:
            check_folder_is_unshared(self.store, current)
        return unreached_files(self._reader(current), current, paths)

    def _drop_previous_files(self, old: IcebergMetadata | None) -> None:
        """Those that have left the metadata log, if the table asks for that."""
        if old is None or old.properties.get(DELETE_AFTER_COMMIT, "").lower() != "true":
            return
        with best_effort(LEFT_BEHIND):
            new = self._pointer.seen()
            if (
                new
                and old.is_same_table(new)
                and new.properties.get(DELETE_AFTER_COMMIT, "").lower() == "true"
            ):
                unlogged = self._pointer.unlogged_files(old, new)
                self._delete_metadata_files(filter(None, map(self.store.inside, unlogged)))

    def _drop_metadata_files(self, before: datetime) -> None:
        current = self._metadata()
        paths = [f"metadata/{entry.name}" for entry in self.store.list("metadata") if entry.modified < before]

        def is_spent(path: str) -> bool:
            if not METADATA_FILE.fullmatch(path) or current.path.endswith(path):
                return False
            if self.catalog_name is None:
                return True
            # A catalog may have put another table in the same folder.
            content = self.store.read_if_any(path)
            return content is not None and current.is_same_table(IcebergMetadata.parse(content, path))

        spent = ordered_map(is_spent, paths, self.store.io_concurrency if self.catalog_name else 0)
        self._delete_metadata_files(compress(paths, spent))

    def _delete_metadata_files(self, paths: Iterable[str]) -> None:
        oldest_first = sorted(filter(METADATA_FILE.fullmatch, paths), key=lambda path: (len(path), path))
        own = [path.rpartition("/") for path in oldest_first]
        checksums = [f"{folder}/.{name}.crc" for folder, _, name in own if folder and self.store.is_local]
        self.store.delete([*map("".join, own), *checksums])

    def _swap(self, change: Callable[[IcebergMetadata], Json]) -> None:
        """For a change that makes no version, and is harmless to make twice."""
        deadline, lease = time.monotonic() + COMMIT_TIMEOUT, CommitLease(self.store)
        try:
            for tries in count():
                started = time.monotonic()
                if self._swap_once(change):
                    return
                if started > deadline:
                    raise ConflictError(
                        f"other writers won {tries + 1} times in a row. Nothing was changed: try again."
                    )
                lease.acquire(3 * (time.monotonic() - started), deadline)
        finally:
            lease.release()

    def _swap_once(self, change: Callable[[IcebergMetadata], Json]) -> bool:
        metadata = self._metadata()
        self._check_writable(metadata)
        iceberg_write_context(metadata, Places(), is_changed=False)
        try:
            if (new := change(metadata)) != metadata.json and not self._pointer.swap(metadata, new):
                return False
        except StorageError:
            # A catalog fails, and reports no conflict, if a snapshot to remove has just been removed.
            if self._metadata().path == metadata.path:
                raise
            return False
        self._drop_previous_files(metadata)
        return True

    def _check_writable(self, metadata: IcebergMetadata) -> None:
        self._pointer.check_writable(metadata)
        if self._reader(metadata).files.is_moved:
            raise UnsupportedError(
                "it was moved or copied, and other engines would look for its files in the old place. "
                "Write its rows to a new table, or rewrite its paths with Spark's `rewrite_table_path`."
            )

    def _metadata(self) -> IcebergMetadata:
        if (metadata := self._pointer.load()) is None:
            raise TableNotFoundError("there is no table here. Check the location, or create the table.")
        return metadata

    def _metadata_with(self, version: int) -> IcebergMetadata:
        seen = self._pointer.seen()
        return seen if seen and version in seen.snapshots else self._metadata()

    def _reader(self, metadata: IcebergMetadata) -> Manifests:
        files = Files(self.store, metadata.json["location"])
        if (reader := self._manifests) is None or reader.files != files:
            self._manifests = reader = Manifests(files)
        return reader


def _available(metadata: IcebergMetadata) -> str:
    line = list(metadata.ancestry(metadata.current))
    return (
        f"Versions {line[-1]['snapshot-id']} to {line[0]['snapshot-id']} are available."
        if line
        else "It has none."
    )
