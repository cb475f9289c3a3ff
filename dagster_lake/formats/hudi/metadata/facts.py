"""What our commits record beside Hudi's own metadata, which has no place for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Self

from dagster_lake.formats.hudi.metadata.instants import Instant
from dagster_lake.model.commit import CommitInfo, Operation
from dagster_lake.model.stored import StoredRecord, stored_as

FACTS = "dagster_lake.commit"
"""Their key in a commit's extra metadata."""

Measures = Mapping[str, tuple[str | None, str | None, bool, bool, bool]]
"""By a field's path and type: bounds as text, and whether it may be null, present and NaN."""
UNKNOWN = (None, None, True, True, True)


@dataclass(frozen=True)
class FileFacts:
    measures: Measures
    blocks: tuple[int, ...]
    """The rows in each row group."""
    has_unique_keys: bool

    @property
    def rows(self) -> int:
        return sum(self.blocks)

    def without_bounds(self) -> Self:
        return replace(self, measures=dict.fromkeys(self.measures, UNKNOWN))


@dataclass(frozen=True)
class LogFacts(FileFacts):
    follows: str
    """The slice that the positions were worked out on."""
    killed: str
    """A bitmap of the positions that the file deletes."""
    tells_all: bool
    """Whether it has the earlier dead positions too, because no commit had told them."""
    has_deletes: bool
    slice_rows: int
    """With this file's, and with the dead ones."""


@dataclass(frozen=True)
class Settings:
    """Unlike `hoodie.properties`, these change with a commit, and each version keeps its own."""

    primary_key: tuple[str, ...]
    key_is_derived: bool
    partition_by: tuple[str, ...]
    sort_by: tuple[str, ...]
    merge_on_read: bool
    properties: Mapping[str, str]


class CommitFacts(StoredRecord):
    instant: str
    info: Annotated[CommitInfo, stored_as("note")]
    operation: Operation
    changes_rows: bool
    is_first: bool
    records: dict[str, int | None]
    settings: Settings | None
    base_files: dict[str, FileFacts]
    log_files: dict[str, LogFacts]

    def without_bounds(self) -> Self:
        base_files = {path: each.without_bounds() for path, each in self.base_files.items()}
        log_files = {path: each.without_bounds() for path, each in self.log_files.items()}
        return self.model_copy(update={"base_files": base_files, "log_files": log_files})


def facts_of(commit: Instant) -> CommitFacts | None:
    if (text := (commit.metadata().get("extraMetadata") or {}).get(FACTS)) is None:
        return None
    facts = CommitFacts.parse(text, f"the commit {commit.time}")
    return facts if facts.instant == commit.time else None  # Hudi can be set to carry extra metadata forward.
