"""Whole states under `_lake/`, so that opening a table reads few commits and lists no data."""

import gzip
import re
from dataclasses import replace

from dagster_lake.formats.hudi.metadata.file_groups import pack_positions, unpack_positions
from dagster_lake.formats.hudi.snapshot.replay import Replay
from dagster_lake.model.errors import DamagedTableError
from dagster_lake.model.stored import StoredRecord
from dagster_lake.storage.limits import unpacked
from dagster_lake.storage.store import Store

INTERVAL = 10

_FOLDER = "_lake/checkpoints"


class _Checkpoint(StoredRecord):
    state: Replay


def checkpoint_versions(store: Store) -> set[int]:
    return {
        int(found[1]) for name in store.names(_FOLDER) if (found := re.fullmatch(r"(\d+)\.json\.gz", name))
    }


def read_checkpoint(store: Store, version: int) -> Replay:
    try:
        return _Checkpoint.parse(unpacked(store.read_immutable(_path(version)), "gzip"), _path(version)).state
    except ValueError as error:
        raise DamagedTableError(
            f"{_path(version)} cannot be read ({error}). Restore it from a backup, or delete it. "
            "What it holds of versions that have expired, such as idle cursors, is then lost."
        ) from error


def write_checkpoint(store: Store, replay: Replay) -> None:
    groups = {
        key: replace(group, dead=(pack_positions(unpack_positions(group.dead)),)) if group.dead else group
        for key, group in replay.groups.items()
    }
    checkpoint = _Checkpoint(state=replace(replay, groups=groups, since_checkpoint=0))
    store.put(_path(replay.version), gzip.compress(checkpoint.model_dump_json().encode(), 1))


def drop_checkpoints(store: Store, before: int) -> None:
    store.delete(_path(version) for version in checkpoint_versions(store) if version < before)


def _path(version: int) -> str:
    return f"{_FOLDER}/{version}.json.gz"
