"""Delete the files that failed writers left behind."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from dagster_lake.formats.registry import METADATA_FOLDERS
from dagster_lake.model.errors import InputError, UnsupportedError
from dagster_lake.model.format import DRAFTS
from dagster_lake.storage.clients.local import DRAFT
from dagster_lake.storage.store import Entry, Folder
from dagster_lake.table.maintenance.expire import head_to_delete_from
from dagster_lake.table.metadata.handle import Access


def remove_orphans(access: Access, older_than: timedelta, dry_run: bool, force: bool) -> list[str]:
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise InputError("`older_than` must be a timedelta of zero or more.")
    access.format.retention(head_to_delete_from(access, older_than, force))  # A table may forbid deleting.
    cutoff = datetime.now(UTC) - older_than
    # Files first and metadata second, so that a file which is committed in between counts as used.
    old = _old_files(access, cutoff)
    drafts = [
        folder.child(entry.name)
        for folder in _own_folders(access, lambda *_: True)
        for entry in folder.files
        if entry.modified < cutoff and (folder.path == DRAFTS or re.fullmatch(DRAFT, entry.name))
    ]
    doomed = [*access.format.orphans(old, cutoff, dry_run=dry_run), *drafts]
    access.store.purge(doomed, dry_run=dry_run)
    return sorted(doomed)


def stored_files(access: Access) -> list[Entry]:
    """All that the table has in its folder, metadata and old versions too."""
    return [entry for folder in _own_folders(access, lambda *_: True) for entry in folder.files]


def _old_files(access: Access, cutoff: datetime) -> list[str]:
    def enters(parent: Folder, name: str) -> bool:
        return not name.startswith(".") and parent.child(name) != "_lake"

    paths: list[str] = []
    for folder in _own_folders(access, enters):
        if others := (METADATA_FOLDERS.keys() - {access.format.folder}) & set(folder.folders):
            raise UnsupportedError(
                f"its folder also holds {min(others)!r}, as a {METADATA_FOLDERS[min(others)]} table does, "
                "whose files would look like orphans. Remove them with the engine that writes the table."
            )
        paths += [folder.child(entry.name) for entry in folder.files if entry.modified < cutoff]
    return paths


def _own_folders(access: Access, enters: Callable[[Folder, str], bool]) -> Iterator[Folder]:
    def is_own(folder: Folder) -> bool:
        is_table = bool(folder.path) and not METADATA_FOLDERS.keys().isdisjoint(folder.folders)
        return not (is_table or folder.is_link)

    return filter(is_own, access.store.walk(lambda parent, name: is_own(parent) and enters(parent, name)))
