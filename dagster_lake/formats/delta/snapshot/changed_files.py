"""The slices that each commit of a range added and removed."""

from dataclasses import replace

from dagster_lake.formats.delta.metadata.actions import Action, file_frame, logical_file
from dagster_lake.formats.delta.metadata.protocol import Protocol
from dagster_lake.formats.delta.metadata.table import DeltaMetadata
from dagster_lake.formats.delta.snapshot.log import Log
from dagster_lake.formats.delta.snapshot.slices import make_slices
from dagster_lake.formats.delta.snapshot.state import DeltaState
from dagster_lake.model.commit import CommitFiles
from dagster_lake.model.errors import GapError
from dagster_lake.model.file_slice import FileSlice


def changed_files(log: Log, since: int, until: DeltaState) -> list[CommitFiles]:
    """`since` is -1 for the table's beginning."""
    listing = log.seen(since)
    if not listing.reaches(until.version):
        listing = log.refresh(since)
    if since > until.version or since < -1:
        raise GapError(f"version {since} does not come before version {until.version}. {listing.available()}")
    if listing.first_missing(since, until.version) is not None:
        raise GapError(f"its history since version {max(since, 0)} has expired. {listing.available()}")
    if since == until.version:
        return []

    # The state before the range tells what a terse `remove` leaves out. Its log may be gone, though.
    before = log.state(listing, since) if since >= listing.oldest else None
    metadata = (before or log.state(listing, max(since + 1, listing.oldest))).native
    commits = dict(log.each_actions(listing, range(since + 1, until.version + 1)))
    live: dict[str, FileSlice] = {}
    if before:
        paths = [
            logical_file(action)[0]
            for actions in commits.values()
            for action in (*actions.get("add", ()), *actions.get("remove", ()))
        ]
        live = {each.path: each for each in before.slices(before.files["file"].is_in(paths))}
    knows_all = before is not None or since == -1

    def slices(actions: list[Action]) -> list[FileSlice]:
        return make_slices(log.store, file_frame("add", actions), metadata.table_metadata) if actions else []

    result = []
    for version, actions in commits.items():
        removed = []
        for action in actions.get("remove", ()):
            path, mask_id = logical_file(action)
            if path in live and live[path].mask_id == mask_id:
                gone = live.pop(path)
            elif knows_all:
                continue
            elif metadata.table_metadata.partition_by and action.get("partitionValues") is None:
                raise GapError(f"version {version} removes {path}, whose partition has expired from the log.")
            else:
                [gone] = slices([action])
            removed.append(gone)
        if "protocol" in actions:
            metadata = replace(metadata, protocol=Protocol(actions["protocol"][-1]))
        if "metaData" in actions:
            metadata = DeltaMetadata(actions["metaData"][-1], metadata.protocol)
        added = slices(actions.get("add", []))
        removed += [live[each.path] for each in added if each.path in live]  # Added again, not twice.
        live |= {each.path: each for each in added}
        change_files = (
            slices(actions["cdc"]) if "cdc" in actions else [] if metadata.is_on("changeDataFeed") else None
        )
        result.append(CommitFiles(log.commit(listing, version, actions), added, removed, change_files))
    return result
