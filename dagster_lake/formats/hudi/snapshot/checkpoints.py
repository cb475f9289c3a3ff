"""Whole states under `_lake/`, so that opening a table reads few commits and lists no data."""

import gzip
import re
from contextlib import suppress
from dataclasses import replace

from dagster_lake.formats.hudi.metadata.file_groups import pack_positions, unpack_positions
from dagster_lake.formats.hudi.snapshot.replay import Replay
from dagster_lake.model.errors import DamagedTableError
from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.limits import unpacked
from dagster_lake.storage.store import Store

INTERVAL = 10

_FOLDER = "_lake/checkpoints"
_NEWEST = f"{_FOLDER}/newest.json"


class _Checkpoint(StoredRecord):
    state: Replay


class Newest(StoredRecord):
    """Saves listing the timeline's past, and the checkpoints. It may be out of date."""

    table_id: str = ""
    tail_start: str = ""
    versions: tuple[int, ...] = ()


def read_newest(store: Store) -> Newest:
    with suppress(DamagedTableError):  # Without it, all is listed.
        return Newest.parse(store.read_if_any(_NEWEST) or "{}", _NEWEST)
    return Newest()


def write_newest(store: Store, newest: Newest) -> None:
    store.put(_NEWEST, newest.model_dump_json().encode())


def checkpoint_versions(store: Store) -> set[int]:
    return {
        int(found[1]) for name in store.names(_FOLDER) if (found := re.fullmatch(r"(\d+)\.json\.gz", name))
    }


def read_checkpoint(store: Store, table_id: str, version: int) -> Replay:
    """One that was written again says the same of its version."""
    try:
        content = store.read_immutable(_path(version), content_id=table_id)
        return _Checkpoint.parse(unpacked(content, "gzip"), _path(version)).state
    except ValueError as error:
        raise DamagedTableError(
            f"{_path(version)} cannot be read ({error}). Restore it from a backup, or delete it. "
            "What it holds of versions that have expired, such as idle cursors, is then lost."
        ) from error


def write_checkpoint(store: Store, table_id: str, replay: Replay) -> None:
    groups = {
        key: replace(group, dead=(pack_positions(unpack_positions(group.dead)),)) if group.dead else group
        for key, group in replay.groups.items()
    }
    checkpoint = _Checkpoint(state=replace(replay, groups=groups, since_checkpoint=0))
    store.put(
        _path(replay.version), gzip.compress(checkpoint.model_dump_json().encode(), 1), content_id=table_id
    )


def drop_checkpoints(store: Store, before: int) -> None:
    store.delete(_path(version) for version in checkpoint_versions(store) if version < before)


def _path(version: int) -> str:
    return f"{_FOLDER}/{version}.json.gz"
