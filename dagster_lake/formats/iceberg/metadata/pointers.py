"""What says which metadata is current, and swaps it for the next: here, the folder's numbered files."""

import gzip
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from pydantic_core import to_json

from dagster_lake.formats.iceberg.metadata.manifests import Files
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.model.errors import InputError, MissingFileError, StorageError, UnsupportedError
from dagster_lake.storage.best_effort import best_effort
from dagster_lake.storage.store import Store

METADATA_FILE = re.compile(r".*\.metadata\.json(\.gz)?")

_NUMBERED = re.compile(r"v(\d+)(\.gz)?\.metadata\.json(\.gz)?")
_CATALOGS = re.compile(r"(\d+)-[0-9a-fA-F-]{36}(\.gz)?\.metadata\.json(\.gz)?")
_SUFFIXES = (".metadata.json", ".gz.metadata.json", ".metadata.json.gz")
_HINT = "version-hint.text"
_STALE_HINT = "The commit landed, but its version hint is stale."
_VERSION_1_ONLY = ("schema", "partition-spec")


class Pointer(ABC):
    @property
    @abstractmethod
    def store(self) -> Store: ...

    @abstractmethod
    def load(self) -> IcebergMetadata | None: ...

    @abstractmethod
    def check_writable(self, metadata: IcebergMetadata) -> None: ...

    @abstractmethod
    def swap(self, old: IcebergMetadata | None, new: Json) -> bool:
        """False if `old` is no longer current. A StorageError means that the outcome is unknown."""

    def recover(self) -> None:
        return


class FolderPointer(Pointer):
    """The layout of Spark's Hadoop catalog, made safe by put-if-absent."""

    def __init__(self, store: Store, pinned: str | None = None) -> None:
        self._store = store
        self._pinned = pinned
        self._is_a_catalogs = False
        self._last: tuple[bytes, IcebergMetadata] | None = None

    @property
    def store(self) -> Store:
        return self._store

    def exists(self) -> bool:
        has_hint = self.store.exists(f"metadata/{_HINT}")
        return has_hint or any(map(METADATA_FILE.fullmatch, self.store.names("metadata")))

    def load(self) -> IcebergMetadata | None:
        try:
            return self._newest()
        except MissingFileError:
            return self._newest()  # An expiry may have come between the listing and the read.

    def check_writable(self, metadata: IcebergMetadata) -> None:
        if self._pinned:
            raise UnsupportedError("it was opened at one metadata file, which is read-only. Open its folder.")
        if self._is_a_catalogs:
            raise UnsupportedError(
                "by its metadata files it belongs to a catalog, which would not see a write to its folder. "
                "Write it through `LakeResource(catalog=...)`, or `open_table(name, catalog=...)`."
            )

    def swap(self, old: IcebergMetadata | None, new: Json) -> bool:
        # Put-if-absent alone is not enough: while we worked, the next file may have come and been expired.
        current = self.load()
        if (current and (current.path, current.json.get("table-uuid"))) != (
            old and (old.path, old.json.get("table-uuid"))
        ):
            return False
        number = _number(old.path) + 1 if old else 1
        if old:
            self.check_writable(old)
            most = max(1, int(old.properties.get("write.metadata.previous-versions-max", 100)))
            previous = {
                "timestamp-ms": old.json["last-updated-ms"],
                "metadata-file": Files(self.store, old.json["location"]).recorded(old.path),
            }
            new = new | {"metadata-log": [*(new.get("metadata-log") or ()), previous][-most:]}
        if old is None or new["last-updated-ms"] == old.json["last-updated-ms"]:
            new = new | {"last-updated-ms": max(int(time.time() * 1000), new["last-updated-ms"])}
        content = to_json({key: value for key, value in new.items() if key not in _VERSION_1_ONLY})
        # Engines race for the name that the table's own codec gives, so we must too.
        is_zipped = new.get("properties", {}).get("write.metadata.compression-codec", "").lower() == "gzip"
        path = f"metadata/v{number}{'.gz' * is_zipped}.metadata.json"
        content = gzip.compress(content) if is_zipped else content
        if old is None:
            self.store.put_if_absent(f"metadata/{_HINT}", b"1")  # First, so that it is never without one.
        stored = self.store.claim(path, content)
        if stored in (content, None):
            self._check_not_overtaken(old, path, new.get("table-uuid"))
        if stored != content:
            return False
        with best_effort(_STALE_HINT):
            self._point_at(path)
        return True

    def _check_not_overtaken(self, old: IcebergMetadata | None, new: str, table_id: str | None) -> None:
        """A put that stalls can land on a name that was taken and expired meanwhile, and fork the table."""
        if (old and self.store.exists(old.path)) or (self._hinted() or 0) <= _number(new):
            return
        if old or self._read(self._newest_listed()).json.get("table-uuid") != table_id:
            self.store.delete([new])
            raise StorageError(f"{new} was expired while it was being written.")

    def recover(self) -> None:
        with best_effort(_STALE_HINT):
            if (
                (current := self.load())
                and not self._is_a_catalogs
                and self._hinted() != _number(current.path)
            ):
                self._point_at(current.path)

    def _point_at(self, path: str) -> None:
        """Some engines trust the hint alone, and a slow writer's must not outlast a later commit's."""
        # Hadoop checks a file against its `.crc`, and would refuse a hint that we have replaced.
        self.store.delete([f"metadata/.{_HINT}.crc"])
        written = None
        while path != written:
            self.store.put(f"metadata/{_HINT}", str(_number(path)).encode())
            written, path = path, self._last_successor(path)
            if path == written and not self.store.exists(path):  # It expired while our put stalled.
                path = self._newest_listed()

    def _newest_listed(self) -> str:
        return f"metadata/{_highest(self.store.names('metadata'), _NUMBERED)[0]}"

    def _hinted(self) -> int | None:
        text = (self.store.read_if_any(f"metadata/{_HINT}") or b"").strip()
        return int(text) if text.isdigit() else None

    def _newest(self) -> IcebergMetadata | None:
        if self._pinned:
            return self._read(self._pinned)
        if self._last and not self._is_a_catalogs:
            with suppress(MissingFileError):
                return self._read(self._last_successor(self._last[1].path))
        # A catalog's files start with a digit, so they are listed first.
        if (hinted := self._hinted()) and not any(
            map(_CATALOGS.fullmatch, self.store.names("metadata", ":"))
        ):
            with suppress(MissingFileError):
                return self._read(self._last_successor(f"metadata/v{hinted}{_SUFFIXES[0]}"))
        names = self.store.names("metadata")
        own, catalogs = (_highest(names, pattern) for pattern in (_NUMBERED, _CATALOGS))
        # Some catalogs number their files as a folder table does, but they keep no hint.
        self._is_a_catalogs = bool(catalogs or (own and _HINT not in names))
        if (
            len(catalogs) > 1
            or len(own) > 1
            or (not own and not catalogs and any(map(METADATA_FILE.fullmatch, names)))
        ):
            raise InputError(
                "its folder does not say which metadata file is current. Open that file, or the catalog."
            )
        candidates = [self._read(f"metadata/{name}") for name in [*own, *catalogs]]
        return max(candidates, key=lambda each: each.json["last-updated-ms"], default=None)

    def _last_successor(self, path: str) -> str:
        """Cheaper than listing a folder that gains three files with each commit."""
        for number in count(_number(path) + 1):
            names = (f"metadata/v{number}{suffix}" for suffix in _SUFFIXES)
            if (successor := next(filter(self.store.exists, names), None)) is None:
                break
            path = successor
        return path

    def _read(self, path: str) -> IcebergMetadata:
        content, last = self.store.read(path), self._last
        if last is None or last[0] != content or last[1].path != path:
            self._last = last = content, IcebergMetadata.parse(content, path)
        return last[1]


def _number(path: str) -> int:
    numbered = _NUMBERED.fullmatch(path.rpartition("/")[2])
    return int(numbered[1]) if numbered else 0


def _highest(names: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    numbers = {name: int(found[1]) for name in names if (found := pattern.fullmatch(name))}
    top = max(numbers.values(), default=0)
    return [name for name, number in numbers.items() if number == top]
