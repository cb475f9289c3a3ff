"""Which files a table has loaded. It is a state file of the commit that holds their rows."""

from contextlib import suppress
from fnmatch import fnmatchcase

import polars as pl

from dagster_lake.ingest.fetching import is_hidden
from dagster_lake.model.errors import GapError, InputError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import column
from dagster_lake.storage.store import Store
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import external_changes_of
from dagster_lake.table.scan.scan import scan_state
from dagster_lake.table.state.following import state_after_other_engines
from dagster_lake.table.state.kinds import FILE_LOG

_SEEN = {"path": pl.String(), "size": pl.Int64(), "modified": pl.Datetime("us", "UTC")}
COLUMNS = pl.Schema({**_SEEN, "digest": pl.String(), "is_changed": pl.Boolean(), "is_excluded": pl.Boolean()})
"""The size and time are the last seen. The digest is of what was loaded, and null if that is not known.

An excluded file's load was rolled back. It is loaded again only with other content.
"""


def landed_files(store: Store, pattern: str) -> pl.DataFrame:
    """In all folders, by path. Hidden files are left out, since those are still being written."""
    store.check_bucket()
    files = [
        (path, entry.size, entry.modified)
        for folder in store.walk(lambda parent, name: not parent.is_link and not is_hidden(name))
        for entry in folder.files
        if not is_hidden(entry.name)
        and fnmatchcase((path := folder.child(entry.name)).lower(), pattern.lower())
    ]
    return pl.DataFrame(files, _SEEN, orient="row").sort("path")


def stored_file_log(table: TableHandle, state: TableState) -> pl.DataFrame | None:
    """Earlier releases excluded no file."""
    stored = state_after_other_engines(table, state).read(FILE_LOG.record)
    return stored if stored is None or "is_excluded" in stored else stored.with_columns(is_excluded=False)


def read_file_log(table: TableHandle, head: TableState | None, file_column: str) -> tuple[pl.DataFrame, bool]:
    """The log, and whether it is the stored one. Rows that came some other way add their files to it."""
    file_log = pl.DataFrame(schema=COLUMNS)
    if head is None:
        return file_log, False
    if file_column not in head.metadata.schema.names:
        raise InputError(
            f"it has no column {file_column!r} to say where its rows came from. If that column has another "
            "name, give it as `file_column`. Otherwise add it, and fill in the files that are loaded already."
        )
    with suppress(GapError):  # The state file is gone.
        if (stored := stored_file_log(table, head)) is not None:
            if external_changes_of(table, head) in ("none", "edited"):
                return stored, True
            file_log = stored
    paths = (
        scan_state(table.name, head).select(path=column(file_column).cast(pl.String)).drop_nulls().unique()
    )
    told = paths.collect(engine="streaming").join(file_log, "path", "full", coalesce=True)
    return told.fill_null(False).sort("path"), False
