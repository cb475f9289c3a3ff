"""File groups, and how new files change them."""

import base64
import re
from dataclasses import dataclass, replace

from pyroaring import BitMap

from dagster_lake.formats.hudi.metadata.facts import FileFacts, LogFacts, Measures

_BASE_NAME = re.compile(r"(?P<id>[^._][^_]*)_\d+-\d+-\d+_(?P<time>\d+)\.(parquet|orc|hfile|lance)")
_LOG_NAME = re.compile(r"\.(?P<id>[^._]+)_(?P<time>\d+)\.log\.(?P<number>\d+)(_\d+-\d+-\d+)?")


@dataclass(frozen=True)
class FileName:
    path: str
    partition: str
    file_id: str
    time: str
    log_number: int | None

    @property
    def group(self) -> str:
        return group_key(self.partition, self.file_id)


@dataclass(frozen=True)
class BaseFile:
    path: str
    size: int
    time: str
    facts: FileFacts | None = None


@dataclass(frozen=True)
class LogFile:
    path: str
    size: int
    time: str
    """The commit whose blocks count. In version 6, several commits append to one file."""
    since: str
    """The file belongs to the newest base file that is no later than this."""
    is_listed: bool = False
    """Found by listing, so the blocks of all commits before `time` count."""
    measures: Measures | None = None
    blocks: tuple[int, ...] | None = None
    has_deletes: bool = True


@dataclass(frozen=True)
class FileGroup:
    """A file group's newest slice."""

    partition: str
    file_id: str
    base: BaseFile | None = None
    logs: tuple[LogFile, ...] = ()
    rows: int | None = None
    dead: tuple[str, ...] | None = ()
    """Bitmaps whose union is the dead positions. None when only reading the logs can tell."""

    @property
    def key(self) -> str:
        return group_key(self.partition, self.file_id)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in (self.base, *self.logs) if file]

    @property
    def identity(self) -> str:
        """The same wherever the slice has the same rows."""
        return f"{self.base and self.base.time} {len(self.logs)} {self.logs[-1].time if self.logs else ''}"

    @property
    def is_ours(self) -> bool:
        return bool(self.base and self.base.facts) and all(log.measures is not None for log in self.logs)

    def with_base(self, base: BaseFile) -> "FileGroup":
        """A compaction that ran beside writers completes after logs that belong to its base file."""
        if self.base and self.base.time > base.time:
            return self
        if later := tuple(log for log in self.logs if log.since >= base.time):
            return replace(self, base=base, logs=later, rows=None, dead=None)
        return replace(self, base=base, logs=(), rows=base.facts.rows if base.facts else None, dead=())

    def without_logs(self) -> "FileGroup":
        assert self.base is not None
        return FileGroup(self.partition, self.file_id).with_base(self.base)

    def with_log(self, log: LogFile, facts: LogFacts | None = None) -> "FileGroup":
        if self.base and log.since < self.base.time:
            return self
        if facts is None or facts.follows != self.identity:
            return replace(self, logs=(*self.logs, log), rows=None, dead=None)
        log = replace(log, measures=facts.measures, blocks=facts.blocks, has_deletes=facts.has_deletes)
        earlier = () if facts.tells_all else self.dead
        dead = None if earlier is None else (*earlier, facts.killed)
        return replace(self, logs=(*self.logs, log), rows=facts.slice_rows, dead=dead)


def group_key(partition: str, file_id: str) -> str:
    return f"{partition}/{file_id}"


def parse_name(path: str) -> FileName | None:
    """None unless it is a base file or a log file."""
    partition, _, name = path.rpartition("/")
    if not (found := _BASE_NAME.fullmatch(name) or _LOG_NAME.fullmatch(name)):
        return None
    number = found.groupdict().get("number")
    return FileName(path, partition, found["id"], found["time"], None if number is None else int(number))


def pack_positions(positions: BitMap) -> str:
    compact = positions.copy()
    compact.run_optimize()
    return base64.b64encode(compact.serialize()).decode()


def unpack_positions(packed: tuple[str, ...]) -> BitMap:
    return BitMap().union(*(BitMap.deserialize(base64.b64decode(each)) for each in packed))
