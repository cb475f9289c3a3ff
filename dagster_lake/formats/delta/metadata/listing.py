"""What the log folder holds at one moment."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Self

from dagster_lake.model.errors import DamagedTableError, VersionNotFoundError
from dagster_lake.storage.store import Entry, Names, Store

LOG = "_delta_log"

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKSUM = re.compile(r"(\d{20})\.crc")
_WHOLE_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint\.(?:parquet|[0-9a-fA-F-]{36}\.(?:json|parquet))")
_CHECKPOINT_PART = re.compile(r"(\d{20})\.checkpoint\.\d{10}\.(\d{10})\.parquet")


def commit_path(version: int) -> str:
    return f"{LOG}/{version:020}.json"


class Listing:
    """Log compaction files are left unread: they only repeat commits that are still there."""

    def __init__(self, entries: Sequence[Entry], start: int) -> None:
        """It has only the files of `start` and later versions."""
        self.start = start
        self.entries = entries
        self.commits: dict[int, Entry] = {}
        self.checksums: dict[int, Entry] = {}
        self.checkpoints: dict[int, list[Entry]] = {}
        parts = defaultdict(list)
        for entry in self.entries:
            if found := _COMMIT.fullmatch(entry.name):
                self.commits[int(found[1])] = entry
            elif found := _CHECKSUM.fullmatch(entry.name):
                self.checksums[int(found[1])] = entry
            elif (found := _WHOLE_CHECKPOINT.fullmatch(entry.name)) and entry.size:
                self.checkpoints[int(found[1])] = [entry]
            elif (found := _CHECKPOINT_PART.fullmatch(entry.name)) and entry.size:
                parts[int(found[1]), int(found[2])].append(entry)
        for (version, count), entries in parts.items():
            if len(entries) == count:
                self.checkpoints.setdefault(version, entries)
        self.head = max([*self.commits, *self.checkpoints], default=None)

    @classmethod
    def of(cls, store: Store, start: int = 0) -> Self:
        return cls(store.list(LOG, Names(after=f"{start:020}" if start else "")), start)

    def including(self, entry: Entry | None) -> "Listing":
        """With a file that was written since."""
        entries = {each.name: each for each in (*self.entries, entry) if each}
        return Listing([entries[name] for name in sorted(entries)], self.start)

    def reaches(self, version: int) -> bool:
        """Whether a longer listing would tell no more about that version."""
        has_start = not self.start or any(at <= version for at in self.checkpoints)
        return self.head is not None and version <= self.head and has_start

    def root_of(self, version: int) -> Entry:
        """The file from which `version` is replayed. An expiry deletes it before any later commit."""
        start = self.start_for(version)
        return self.commits[0] if start < 0 else self.checkpoints[start][0]

    def start_for(self, version: int) -> int:
        """The checkpoint from which `version` is replayed, or -1 for the table's beginning."""
        if self.head is None or not self.oldest <= version <= self.head:
            raise VersionNotFoundError(f"version {version} has expired or never existed. {self.available()}")
        start = max((at for at in self.checkpoints if at <= version), default=-1)
        if (missing := self.first_missing(start, version)) is not None:
            raise DamagedTableError(
                f"the log file {commit_path(missing)} is missing. Restore it from a backup."
            )
        return start

    def first_missing(self, since: int, until: int) -> int | None:
        return next((at for at in range(since + 1, until + 1) if at not in self.commits), None)

    def available(self) -> str:
        if self.head is None:
            return "The table is gone."
        return f"Versions {self.oldest} to {self.head} are available."

    @cached_property
    def oldest(self) -> int:
        """The oldest version that can be rebuilt."""
        return 0 if 0 in self.commits else min(self.checkpoints, default=0)

    @cached_property
    def modified(self) -> dict[int, datetime]:
        """Commit files' times to the millisecond, nudged to rise with the version, as Spark does."""
        times: dict[int, datetime] = {}
        for version, entry in self.commits.items():
            time = entry.modified.replace(microsecond=entry.modified.microsecond // 1000 * 1000)
            if version - 1 in times:
                time = max(time, times[version - 1] + timedelta(milliseconds=1))
            times[version] = time
        return times
