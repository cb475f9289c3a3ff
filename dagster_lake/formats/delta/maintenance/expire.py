"""Find the files that only expired versions need, and trim the log."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.formats.delta.metadata.deletion_vectors import vector_path
from dagster_lake.formats.delta.metadata.listing import LOG, Listing, commit_path
from dagster_lake.formats.delta.metadata.table import LOG_RETENTION
from dagster_lake.formats.delta.snapshot.checkpoints import SIDECARS, sidecars_of, write_checkpoint
from dagster_lake.formats.delta.snapshot.log import Log
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.model.errors import MissingFileError

_VERSIONED = re.compile(r"\.?(\d{20})\.")  # Hadoop's own checksum files start with a dot.
_SIDECAR_GRACE = timedelta(days=2)


def expired_files(log: Log, min_retained: DeltaState, head: DeltaState) -> list[str]:
    listing = log.listing()
    if (missing := listing.first_missing(min_retained.version, head.version)) is not None:
        raise MissingFileError(f"the log file {commit_path(missing)} is missing, so nothing was expired.")
    needed: list[Action] = min_retained.files.select("path", "deletionVector").to_dicts()
    mentioned: list[Action] = min_retained.replay.removes.select("path", "deletionVector").to_dicts()
    for version, actions in log.each_actions(listing, listing.commits):
        if version <= min_retained.version:
            mentioned += [
                action for action_type in ("add", "remove", "cdc") for action in actions.get(action_type, ())
            ]
        if version >= min_retained.version:
            needed += actions.get("add", ())
        if (
            version > min_retained.version
        ):  # The oldest retained version's own change files hold rows of the version before it.
            needed += actions.get("cdc", ())

    # A converted folder has one name in many partitions. Yet a path that seems to lead elsewhere may not.
    places = {path: log.store.inside(path) for path in paths_of(needed)}
    kept = {posixpath.normpath(own) for own in places.values() if own}
    names = {posixpath.basename(path) for path, own in places.items() if not own}
    # A clone names files in its source's folder. Those are not ours to delete.
    spent = {posixpath.normpath(own) for own in map(log.store.inside, paths_of(mentioned)) if own} - kept
    return sorted(
        own for own in spent if posixpath.basename(own) not in names and not own.startswith((LOG, "_lake"))
    )


def log_start(listing: Listing, min_retained: DeltaState, head: DeltaState, *, force: bool) -> int:
    """The oldest version whose log stays. Spark's streams count on the log outlasting the data files."""
    if force:
        return min_retained.version
    if not head.native.flag("delta.enableExpiredLogCleanup", True):
        return 0
    retention = head.native.duration(LOG_RETENTION)
    cutoff = datetime.now(UTC) - (timedelta(days=30) if retention is None else retention)
    return min(
        min_retained.version, max((v for v, at in listing.modified.items() if at <= cutoff), default=0)
    )


def drop_history(log: Log, min_retained: DeltaState, head: DeltaState, *, force: bool) -> None:
    listing = log.listing()
    keep_from = log_start(listing, min_retained, head, force=force)
    if keep_from < listing.oldest or keep_from == 0:
        return
    if keep_from not in listing.checkpoints:
        write_checkpoint(
            log.state(listing, keep_from), is_newest=keep_from > max(listing.checkpoints, default=0)
        )
    expired = sorted(
        (int(found[1]), entry.name)
        for entry in listing.entries
        if (found := _VERSIONED.match(entry.name))
        and int(found[1]) < keep_from + entry.name.endswith(".compacted.json")
    )
    # What versions are replayed from goes first: readers then take them all for expired, and so do writers.
    roots = dict.fromkeys(name for version, name in expired if not version or ".checkpoint." in name)
    for names in (roots, [name for _, name in expired if name not in roots]):
        log.store.delete(f"{LOG}/{name}" for name in names)
    log.refresh()
    _drop_sidecars(log)


def _drop_sidecars(log: Log) -> None:
    """Young ones may belong to a checkpoint that is still being written."""
    cutoff = datetime.now(UTC) - _SIDECAR_GRACE
    if old := {entry.name for entry in log.store.list(SIDECARS) if entry.modified < cutoff}:
        checkpoints = [entry.name for entry in Listing.of(log.store).entries if ".checkpoint." in entry.name]
        used = {sidecar for name in checkpoints if name[0] != "." for sidecar in sidecars_of(log.store, name)}
        log.store.delete(f"{SIDECARS}/{name}" for name in old - used if name.endswith(".parquet"))


def paths_of(files: Iterable[Action]) -> Iterator[str]:
    for action in files:
        yield unquote(action["path"])
        if (vector := action.get("deletionVector")) and (path := vector_path(vector)):
            yield path
