"""What says which metadata is current, and swaps it for the next: here, the folder's numbered files."""

import gzip
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import to_json

from dagster_lake.formats.iceberg.metadata.manifests import Files
from dagster_lake.formats.iceberg.metadata.schemas import Json
from dagster_lake.formats.iceberg.metadata.table import IcebergMetadata
from dagster_lake.model.errors import CommitUnknownError, InputError, MissingFileError, UnsupportedError
from dagster_lake.storage.best_effort import best_effort
from dagster_lake.storage.parallel import started
from dagster_lake.storage.store import Names, Store

METADATA_FILE = re.compile(r".*\.metadata\.json(\.gz)?")

_NUMBERED = re.compile(r"v(\d+)(\.gz)?\.metadata\.json(\.gz)?")
_CATALOGS = re.compile(r"(\d+)-[0-9a-fA-F-]{36}(\.gz)?\.metadata\.json(\.gz)?")
_FEW_FILES = 64
"""With more numbered files than this, a search starts from the version hint."""
_IS_CROWDED = "is crowded"
_HINT = "version-hint.text"
_STALE_HINT = "The commit landed, but its version hint is stale."
_VERSION_1_ONLY = ("schema", "partition-spec")


class Pointer(ABC):
    takes_attachments = True

    @property
    @abstractmethod
    def store(self) -> Store: ...

    @abstractmethod
    def load(self) -> IcebergMetadata | None: ...

    @abstractmethod
    def seen(self) -> IcebergMetadata | None:
        """What it last loaded or swapped in."""

    @abstractmethod
    def check_writable(self, metadata: IcebergMetadata) -> None: ...

    @abstractmethod
    def swap(self, old: IcebergMetadata | None, new: Json) -> bool:
        """False if `old` is no longer current. A StorageError means that the outcome is unknown."""

    def unlogged_files(self, old: IcebergMetadata, new: IcebergMetadata) -> set[str]:
        """The earlier metadata files that have left the log of `new`, which has replaced `old`."""
        files = Files(self.store, new.json["location"])
        return {*map(files.local, old.previous_files)} - {*map(files.local, [*new.previous_files, new.path])}

    def recover(self) -> None:
        return


class FolderPointer(Pointer):
    """The layout of Spark's Hadoop catalog, made safe by put-if-absent."""

    def __init__(self, store: Store, pinned: str | None = None) -> None:
        self._store = store
        self._pinned = pinned
        self._is_a_catalogs = False
        self._is_plain = False
        """Whether the folder was found to have a version hint, and no catalog's files."""
        self._is_crowded = bool(store.hint(_IS_CROWDED))
        self._names: Sequence[str] | None = None
        """Those among which the newest file was, at the last look."""
        self._last: tuple[bytes, IcebergMetadata] | None = None

    @property
    def store(self) -> Store:
        return self._store

    def exists(self) -> bool:
        return _HINT in (names := self._look()) or any(map(METADATA_FILE.fullmatch, names))

    def load(self) -> IcebergMetadata | None:
        self._names = None
        return self.seen()

    def seen(self) -> IcebergMetadata | None:
        if self._pinned:
            return self._read(self._pinned)
        try:
            return self._newest(self._look() if (names := self._names) is None else names)
        except MissingFileError:
            return self._newest(self._look())  # An expiry may have come between the listing and the read.

    def check_writable(self, metadata: IcebergMetadata) -> None:
        if self._pinned:
            raise UnsupportedError("it was opened at one metadata file, which is read-only. Open its folder.")
        if self._is_a_catalogs:
            raise UnsupportedError(
                "by its metadata files it belongs to a catalog, which would not see a write to its folder. "
                "Write it through `LakeResource(catalog=...)`, or `open_table(name, catalog=...)`."
            )

    def swap(self, old: IcebergMetadata | None, new: Json) -> bool:
        # Put-if-absent alone is not enough: while we worked, the next file may have come and been deleted.
        if not (old and self._is_undisturbed(old)) and not _is_same(self.load(), old):
            return False
        number = _number(old.path) + 1 if old else 1
        if old:
            self.check_writable(old)
            most = IcebergMetadata(new).most_previous_versions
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
        if stored not in (content, None) or self._is_overtaken(old, IcebergMetadata(new, path)):
            return False
        with best_effort(_STALE_HINT):
            self._point_at_newest()
        return True

    def _is_undisturbed(self, old: IcebergMetadata) -> bool:
        """Whether the file is still there, has no successor, and no catalog has taken the folder over."""
        if self.store.is_local or not _is_same(self.seen(), old):  # Listing a disk is as cheap.
            return False
        content_id, following = self.store.content_id(old.path), Names(f"v{_number(old.path) + 1}.")
        is_there, has_successor, has_catalog = self.store.together(
            lambda: (entry := self.store.entry(old.path)) is not None and entry.tag == content_id,
            lambda: bool(self.store.names("metadata", following)),
            self._has_catalog_files,
        )
        self._is_plain &= not has_catalog
        return is_there and not has_successor and not has_catalog

    def _is_overtaken(self, old: IcebergMetadata | None, new: IcebergMetadata) -> bool:
        """A put that stalls can land on a name that was taken and deleted meanwhile, and fork the table.

        So can one beside a file of the same number that has another codec's name.
        """
        newest = _highest(self._look(), _NUMBERED)
        if [f"metadata/{name}" for name in newest] == [new.path]:
            return False
        head = self.seen() if newest and _number(newest[0]) > _number(new.path) else None
        if is_ours := _descends(head, old, new) if head else False:
            return False
        self.store.delete([new.path])
        self._names = None
        if is_ours is None:
            raise CommitUnknownError(
                f"while {new.path} was written, others committed and expired all that would tell whether it "
                "counts. No data file was deleted. Look at the table before writing the same rows again."
            )
        return True

    def unlogged_files(self, old: IcebergMetadata, new: IcebergMetadata) -> set[str]:
        """With any that were left before. A reader could take the file before a gap for the newest."""
        names = self.store.names("metadata", Names("v")) if self._is_crowded else self._names or ()
        oldest = min(filter(None, map(_number, [*new.previous_files, new.path])), default=0)
        return {f"metadata/{name}" for name in names if 0 < _number(name) < oldest}

    def recover(self) -> None:
        with best_effort(_STALE_HINT):
            if (
                (current := self.seen())
                and not self._is_a_catalogs
                and self._hinted() != _number(current.path)
            ):
                self._look()
                self._point_at_newest()

    def _point_at_newest(self) -> None:
        """Some engines trust the hint alone, and a slow writer's must not outlast a later commit's."""
        if self.store.is_local:  # There Hadoop checks a file against its `.crc`, and would refuse ours.
            self.store.delete([f"metadata/.{_HINT}.crc"])
        written, names = 0, self._names or self._look()
        while (number := max(map(_number, names), default=0)) > written:
            self.store.put(f"metadata/{_HINT}", str(written := number).encode())
            names = self._look()

    def _hinted(self) -> int | None:
        """As of the last look."""
        with suppress(MissingFileError):
            read = self.store.read if self._is_crowded else self.store.read_immutable
            return int(text) if (text := read(f"metadata/{_HINT}").strip()).isdigit() else None
        return None

    def _look(self) -> Sequence[str]:
        has_catalog = None if self._is_plain else started(self._has_catalog_files, self.store.io_concurrency)
        names = [] if self._is_crowded else self.store.names("metadata", Names("v", enough=_FEW_FILES))
        if self._is_crowded or len(names) == _FEW_FILES:
            self._is_crowded = True
            self.store.set_hint(_IS_CROWDED, True)
            names = self._from_hint()
        is_numbered = _HINT in names and any(map(_NUMBERED.fullmatch, names))
        self._is_plain = is_numbered and not (has_catalog and has_catalog())
        self._names = names = names if self._is_plain else self.store.names("metadata")
        return names

    def _has_catalog_files(self) -> bool:
        """They start with a digit, so they are listed first."""
        return any(map(_CATALOGS.fullmatch, self.store.names("metadata", Names(before=":"))))

    def _from_hint(self) -> list[str]:
        """The file that it names and those that follow, without listing all that came before."""
        names, number = [_HINT], self._hinted()
        while number:
            own, following = f"v{number}", f"v{number + 1}"
            prefix = own.rstrip("9")[:-1] or "v"  # What the two names share.
            names += self.store.names("metadata", Names(prefix, own if own < following else ""))
            if (newest := max(map(_number, names))) < number:
                break
            if newest == number or (
                len(str(newest + 1)) == len(str(number)) and f"v{newest + 1}".startswith(prefix)
            ):
                return list(dict.fromkeys(names))
            number = newest
        return []

    def _newest(self, names: Sequence[str]) -> IcebergMetadata | None:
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

    def _read(self, path: str) -> IcebergMetadata:
        content, last = self.store.read_immutable(path), self._last
        if last is None or last[0] != content or last[1].path != path:
            self._last = last = content, IcebergMetadata.parse(content, path)
        return last[1]


def _is_same(one: IcebergMetadata | None, other: IcebergMetadata | None) -> bool:
    return one is other or bool(one and other and (one.path, one.json) == (other.path, other.json))


def _descends(head: IcebergMetadata, old: IcebergMetadata | None, new: IcebergMetadata) -> bool | None:
    """Whether `head` was made from `new`. None if that matters, and its history no longer tells."""
    if old is None or head.json.get("table-uuid") != new.json.get("table-uuid"):
        return head.json.get("table-uuid") == new.json.get("table-uuid")
    logged = (
        (_number(each["metadata-file"]), each["timestamp-ms"]) for each in head.json.get("metadata-log") or ()
    )
    is_logged = (_number(new.path), new.json["last-updated-ms"]) in logged
    if (added := new.current) is None or added["snapshot-id"] in old.snapshots:
        return is_logged  # A change that makes no version is harmless to make twice.
    for each in head.snapshots.values():
        if added["snapshot-id"] in (each["snapshot-id"], each.get("parent-snapshot-id")):
            return True
    has_rival = any(
        each.get("sequence-number") == added["sequence-number"] for each in head.snapshots.values()
    )
    return False if has_rival else is_logged or None


def _number(path: str) -> int:
    numbered = _NUMBERED.fullmatch(path.rpartition("/")[2])
    return int(numbered[1]) if numbered else 0


def _highest(names: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    numbers = {name: int(found[1]) for name in names if (found := pattern.fullmatch(name))}
    top = max(numbers.values(), default=0)
    return [name for name, number in numbers.items() if number == top]
