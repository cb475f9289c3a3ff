"""Delete the files that failed writers left behind."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from dagster_lake.formats.registry import METADATA_FOLDERS
from dagster_lake.model.errors import InputError, UnsupportedError
from dagster_lake.model.format import STAGING_FOLDER
from dagster_lake.storage.clients.local import TEMPORARY_FILE
from dagster_lake.storage.store import Entry, Folder
from dagster_lake.table.maintenance.expire import head_to_delete_from
from dagster_lake.table.metadata.condemned import CONDEMNED_FOLDER, condemning
from dagster_lake.table.metadata.handle import TableHandle


def remove_orphans(handle: TableHandle, older_than: timedelta, dry_run: bool, force: bool) -> list[str]:
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise InputError("`older_than` must be a timedelta of zero or more.")
    handle.format.retention(head := head_to_delete_from(handle, older_than, force))  # It may forbid deleting.
    cutoff = datetime.now(UTC) - older_than
    # Files first and metadata second, so that a file which is committed in between counts as used.
    old = _old_files(handle, cutoff)
    staged_files = [
        folder.child(entry.name)
        for folder in _own_folders(handle, lambda *_: True)
        for entry in folder.files
        if entry.modified < cutoff
        and (folder.path in (STAGING_FOLDER, CONDEMNED_FOLDER) or re.fullmatch(TEMPORARY_FILE, entry.name))
    ]
    unnamed = handle.format.orphans(old, cutoff, dry_run=dry_run)
    if unnamed and not dry_run:
        with condemning(handle.store, unnamed):
            if handle.head().version != head.version:
                unnamed = handle.format.orphans(unnamed, cutoff, dry_run=False)
            handle.store.delete(unnamed)
    handle.store.delete([] if dry_run else staged_files)
    return sorted([*unnamed, *staged_files])


def stored_files(handle: TableHandle) -> list[Entry]:
    """All that the table has in its folder, metadata and old versions too."""
    return [entry for folder in _own_folders(handle, lambda *_: True) for entry in folder.files]


def _old_files(handle: TableHandle, cutoff: datetime) -> list[str]:
    def enters(parent: Folder, name: str) -> bool:
        return not name.startswith(".") and parent.child(name) != "_lake"

    paths: list[str] = []
    for folder in _own_folders(handle, enters):
        if others := (METADATA_FOLDERS.keys() - {handle.format.folder}) & set(folder.folders):
            raise UnsupportedError(
                f"its folder also holds {min(others)!r}, as a {METADATA_FOLDERS[min(others)]} table does, "
                "whose files would look like orphans. Remove them with the engine that writes the table."
            )
        paths += [folder.child(entry.name) for entry in folder.files if entry.modified < cutoff]
    return [path for path in paths if not handle.store.is_anothers(path)]


def _own_folders(handle: TableHandle, enters: Callable[[Folder, str], bool]) -> Iterator[Folder]:
    def is_own(folder: Folder) -> bool:
        is_table = bool(folder.path) and not METADATA_FOLDERS.keys().isdisjoint(folder.folders)
        return not (is_table or folder.is_link)

    return filter(is_own, handle.store.walk(lambda parent, name: is_own(parent) and enters(parent, name)))
