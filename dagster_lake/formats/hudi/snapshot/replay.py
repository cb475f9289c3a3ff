"""Work out a version's file groups and settings, commit by commit."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dagster_lake.formats.hudi.metadata.config import damaged
from dagster_lake.formats.hudi.metadata.facts import Settings, facts_of
from dagster_lake.formats.hudi.metadata.file_groups import (
    BaseFile,
    FileGroup,
    FileName,
    LogFile,
    group_key,
    parse_name,
)
from dagster_lake.formats.hudi.metadata.instants import REPLACE_COMMIT, Instant, Json
from dagster_lake.formats.hudi.metadata.listing import cleaned_files, list_files
from dagster_lake.formats.hudi.metadata.operations import is_table_service, write_stats
from dagster_lake.formats.hudi.metadata.timeline import Timeline
from dagster_lake.model.format import NO_VERSION


@dataclass
class Replay:
    version: int = NO_VERSION
    order: int = 0
    groups: dict[str, FileGroup] = field(default_factory=dict)
    schema: str | None = None
    evolves_on_read: bool = False
    settings: Settings | None = None
    records: dict[str, int] = field(default_factory=dict)
    since_checkpoint: int | None = None
    """How many commits ago there was one. None if the start had to be found by listing."""
    is_shared: bool = False
    """Whether another engine has written it. Its clock may be behind, so all of the timeline is listed."""
    covered: frozenset[str] = frozenset()
    """The active commits that went into it. A clock or a listing can bring up an earlier one later."""

    def copy(self) -> "Replay":
        return replace(self, groups=dict(self.groups))

    def apply(self, commit: Instant) -> dict[str, FileGroup | None]:
        """Returns the groups that the commit touched, as they were before it."""
        metadata, facts = commit.metadata(), facts_of(commit)
        before: dict[str, FileGroup | None] = {}
        for name, size in _written(commit):
            group = self.groups.get(name.group)
            before.setdefault(name.group, group)
            group = group or FileGroup(name.partition, name.file_id)
            if name.log_number is None:
                base = BaseFile(
                    name.path, size, name.time, facts.base_files.get(name.path) if facts else None
                )
                self.groups[name.group] = group.with_base(base)
            else:
                # Version 6 names a log file after its base file, later ones after its own commit.
                log = LogFile(
                    name.path, size, commit.time, commit.completion if name.time == commit.time else name.time
                )
                self.groups[name.group] = group.with_log(
                    log, facts.log_files.get(name.path) if facts else None
                )
        for key in replaced_groups(metadata):
            before.setdefault(key, self.groups.pop(key, None))
        self._take_schema(metadata)
        self.is_shared |= facts is None
        if facts:
            self.settings = facts.settings or self.settings
            merged = {**self.records, **facts.records}
            self.records = {name: value for name, value in merged.items() if value is not None}
        self.version, self.order = commit.version, commit.order
        self.since_checkpoint = None if self.since_checkpoint is None else self.since_checkpoint + 1
        return before

    def _take_schema(self, metadata: Json) -> None:
        """Maintenance may have begun under an earlier schema, and a delete may carry none."""
        extra = metadata.get("extraMetadata") or {}
        if _has_fields(extra.get("schema")) and not (self.schema and is_table_service(metadata)):
            self.schema = extra["schema"]
        self.evolves_on_read |= bool(extra.get("latest_schema"))


def state_before(timeline: Timeline, commits: Sequence[Instant]) -> Replay:
    """The files that are older than all of `commits`. They count as committed, whatever the archive says."""
    if not commits or ((facts := facts_of(commits[0])) and facts.is_first):
        return Replay(since_checkpoint=0)
    start = min(each.time for each in commits)
    later = {each.time for each in (*commits, *timeline.pending)}
    files = {name: size for name, size in list_files(timeline.store).items() if name.time < start}
    # So that a version which needed a cleaned file is refused, and not read without it.
    cleaned = (parse_name(path) for path in cleaned_files(timeline.cleans_after(start)))
    files = {name: 0 for name in cleaned if name and name.time < start} | files
    replay = Replay()
    if not files:
        return replay
    earlier = {each.time: each for each in timeline.all_commits if each.time < start}
    for name in sorted(
        files, key=lambda name: (name.log_number is not None, name.time, name.log_number, name.path)
    ):
        if name.time in later:
            continue
        group = replay.groups.get(name.group) or FileGroup(name.partition, name.file_id)
        if name.log_number is None:
            replay.groups[name.group] = group.with_base(BaseFile(name.path, files[name], name.time))
        else:
            since = earlier[name.time].completion if name.time in earlier else name.time
            replay.groups[name.group] = group.with_log(
                LogFile(name.path, files[name], start, since, is_listed=True)
            )
    for commit in earlier.values():
        for key in replaced_groups(commit.metadata()) if commit.action == REPLACE_COMMIT else ():
            replay.groups.pop(key, None)
    for commit in reversed(earlier.values()):
        if replay.schema is None:
            replay._take_schema(commit.metadata())
    return replay


def _written(commit: Instant) -> Iterator[tuple[FileName, int]]:
    """Base files first. A log compaction only repeats blocks that are still there."""
    if commit.metadata().get("operationType") == "LOG_COMPACT":
        return
    files = {}
    for stat in write_stats(commit.metadata()):
        if (name := parse_name(stat["path"])) is None:
            raise damaged(f"the commit {commit.time}", f"{stat['path']} is not named like a Hudi file")
        files[name] = stat.get("fileSizeInBytes") or 0
    yield from sorted(files.items(), key=lambda file: file[0].log_number or 0)


def replaced_groups(metadata: Json) -> list[str]:
    replaced = metadata.get("partitionToReplaceFileIds") or {}
    return [group_key(partition, file_id) for partition, ids in replaced.items() for file_id in ids]


def _has_fields(schema: str | None) -> bool:
    try:
        return bool(schema) and "fields" in json.loads(schema or "")
    except (ValueError, TypeError) as error:
        raise damaged("its Avro schema", error) from error
