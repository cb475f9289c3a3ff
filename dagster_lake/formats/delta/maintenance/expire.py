"""Find the files that only expired versions need, and trim the log."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.formats.delta.metadata.deletion_vectors import vector_path
from dagster_lake.formats.delta.metadata.listing import LOG, Listing, commit_path
from dagster_lake.formats.delta.snapshot.checkpoints import SIDECARS, sidecars_of, write_checkpoint
from dagster_lake.formats.delta.snapshot.log import Log
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.model.errors import MissingFileError

LOG_RETENTION = "delta.logRetentionDuration"

_VERSIONED = re.compile(r"\.?(\d{20})\.")  # Hadoop's own checksum files start with a dot.
_DATA_FILE = re.compile(
    r"((_change_data|[^._/][^/]*|[^/]+=[^/]*)/)*([^._/][^/]*\.parquet|deletion_vector_[^/]+\.bin)"
)
_SIDECAR_GRACE = timedelta(days=2)


def expired_files(log: Log, floor: DeltaState, head: DeltaState) -> list[str]:
    listing = log.listing()
    if (missing := listing.first_missing(floor.version, head.version)) is not None:
        raise MissingFileError(f"the log file {commit_path(missing)} is missing, so nothing was expired.")
    needed: list[Action] = floor.files.select("path", "deletionVector").to_dicts()
    mentioned: list[Action] = floor.replay.removes.select("path", "deletionVector").to_dicts()
    for version in listing.commits:
        actions = log.actions(listing, version)
        if version <= floor.version:
            mentioned += [action for kind in ("add", "remove", "cdc") for action in actions.get(kind, ())]
        if version >= floor.version:
            needed += actions.get("add", ())
        if version > floor.version:  # The floor's own change files hold rows of the version before it.
            needed += actions.get("cdc", ())

    # A converted folder has one name in many partitions. Yet a path that seems to lead elsewhere may not.
    places = {path: log.store.inside(path) for path in _paths(needed)}
    kept = {posixpath.normpath(own) for own in places.values() if own}
    names = {posixpath.basename(path) for path, own in places.items() if not own}
    # A clone names files in its source's folder. Those are not ours to delete.
    spent = {posixpath.normpath(own) for own in map(log.store.inside, _paths(mentioned)) if own} - kept
    return sorted(
        own for own in spent if posixpath.basename(own) not in names and not own.startswith((LOG, "_lake"))
    )


def unnamed_files(log: Log, paths: Sequence[str]) -> list[str]:
    """The data files among `paths` that neither a commit nor a checkpoint mentions."""
    listing = log.listing()
    assert listing.head is not None
    mentioned: list[Action] = []
    for version in sorted({*listing.checkpoints, listing.head}):
        state = log.state(listing, version)
        for files in (state.files, state.replay.removes):
            mentioned += files.select("path", "deletionVector").to_dicts()
    for version in listing.commits:
        actions = log.actions(listing, version)
        mentioned += [action for kind in ("add", "remove", "cdc") for action in actions.get(kind, ())]
    names = {path.rpartition("/")[2] for path in _paths(mentioned)}
    return [path for path in paths if _DATA_FILE.fullmatch(path) and path.rpartition("/")[2] not in names]


def log_start(listing: Listing, floor: DeltaState, head: DeltaState, *, force: bool) -> int:
    """The oldest version whose log stays. Spark's streams count on the log outlasting the data files."""
    if force:
        return floor.version
    if not head.metadata.flag("delta.enableExpiredLogCleanup", True):
        return 0
    retention = head.metadata.duration(LOG_RETENTION)
    cutoff = datetime.now(UTC) - (timedelta(days=30) if retention is None else retention)
    return min(floor.version, max((v for v, at in listing.modified.items() if at <= cutoff), default=0))


def drop_history(log: Log, floor: DeltaState, head: DeltaState, *, force: bool) -> None:
    listing = log.listing()
    keep_from = log_start(listing, floor, head, force=force)
    if keep_from < listing.oldest or keep_from == 0:
        return
    if keep_from not in listing.checkpoints:
        write_checkpoint(
            log.state(listing, keep_from), is_newest=keep_from > max(listing.checkpoints, default=0)
        )
    # Oldest first, so that the commits that remain are always consecutive.
    expired = sorted(
        (int(found[1]), entry.name)
        for entry in listing.entries
        if (found := _VERSIONED.match(entry.name))
        and int(found[1]) < keep_from + entry.name.endswith(".compacted.json")
    )
    log.store.delete(f"{LOG}/{name}" for _, name in expired)
    _drop_sidecars(log)


def _drop_sidecars(log: Log) -> None:
    """Young ones may belong to a checkpoint that is still being written."""
    cutoff = datetime.now(UTC) - _SIDECAR_GRACE
    if old := {entry.name for entry in log.store.list(SIDECARS) if entry.modified < cutoff}:
        checkpoints = [entry.name for entry in Listing(log.store).entries if ".checkpoint." in entry.name]
        used = {sidecar for name in checkpoints if name[0] != "." for sidecar in sidecars_of(log.store, name)}
        log.store.delete(f"{SIDECARS}/{name}" for name in old - used if name.endswith(".parquet"))


def _paths(files: Iterable[Action]) -> Iterator[str]:
    for action in files:
        yield unquote(action["path"])
        if (vector := action.get("deletionVector")) and (path := vector_path(vector)):
            yield path
