"""Find the files that no commit names."""

import re
from collections.abc import Sequence

from dagster_lake.formats.delta.maintenance.expire import paths_of
from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.formats.delta.snapshot.log import Log

_DATA_FILE = re.compile(
    r"((_change_data|[^._/][^/]*|[^/]+=[^/]*)/)*([^._/][^/]*\.parquet|deletion_vector_[^/]+\.bin)"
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
    for _, actions in log.each_actions(listing, listing.commits):
        mentioned += [
            action for action_type in ("add", "remove", "cdc") for action in actions.get(action_type, ())
        ]
    names = {path.rpartition("/")[2] for path in paths_of(mentioned)}
    return [path for path in paths if _DATA_FILE.fullmatch(path) and path.rpartition("/")[2] not in names]
