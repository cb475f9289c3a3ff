"""Where a table is: which paths are its own, and how a failure to reach one is told."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from dagster_lake.model.errors import (
    AccessDeniedError,
    DamagedTableError,
    InputError,
    LakeError,
    MissingFileError,
    StorageError,
)
from dagster_lake.storage.clients.connecting import connect
from dagster_lake.storage.clients.generic import Client
from dagster_lake.storage.clients.paths import account_of, canonical, is_absolute, scheme_of
from dagster_lake.storage.redaction import redacted

Location = str | os.PathLike[str]

_MARK = re.compile(r"(-[0-9a-f]{16})\.\w+$")


class TableLocation:
    """Paths are relative to the folder, or absolute on one file system. Only its own files are changed."""

    def __init__(
        self, uri: Location, storage_options: Mapping[str, Any], client: Client | None, *, is_read_only: bool
    ) -> None:
        """`client` is one that is set up already, with the credentials that a catalog gave."""
        uri = os.fspath(uri)
        is_url = "://" in uri and not uri.startswith("file://")
        if not uri or (is_url and (urlsplit(uri).password or urlsplit(uri).query)):
            raise InputError(
                "a table's location must be a path or a URL with no password or query. "
                "Pass credentials in `storage_options`."
            )
        self.uri = uri.rstrip("/")
        self.is_read_only, self._options = is_read_only, storage_options
        with self.attempt("connect to", "its storage"):
            self.client = client or connect(canonical(uri), storage_options)
            self.root: str = self.client.fs._strip_protocol(canonical(uri)).rstrip("/")
        self.uri = self.uri if is_url else self.root
        self.bytes_written = 0
        """Roughly: only for telling progress."""

    @property
    def url(self) -> str:
        return self.uri if "://" in self.uri else _file_url(self.uri)

    @property
    def mark(self) -> str:
        """A file outside the folder is the table's own only if its name has this."""
        return f"-{hashlib.sha256(self.root.encode()).hexdigest()[:16]}"

    def url_of(self, path: str) -> str:
        if not is_absolute(path):
            return f"{self.url}/{path}"
        return _file_url(self.resolve(path)) if self.client.is_local else path

    @property
    def is_local(self) -> bool:
        return self.client.is_local

    def local_path(self, path: str) -> str | None:
        return self.resolve(path) if self.client.is_local else None

    def inside(self, path: str) -> str | None:
        """The path relative to the folder, or None if it leads out of it."""
        if is_absolute(path):
            if not self.reaches(path) or not self.resolve(path).startswith(f"{self.root}/"):
                return None
            path = self.resolve(path).removeprefix(f"{self.root}/")
        return None if ".." in path.split("/") else path

    def owned(self, path: str) -> str | None:
        """As `inside`, or the path itself if the file is the table's own elsewhere."""
        is_marked = is_absolute(path) and self.mark in path.rpartition("/")[2] and self.reaches(path)
        return self.inside(path) or (path if is_marked else None)

    def is_anothers(self, path: str) -> bool:
        """Whether its name has the mark of another table, which keeps files in this one's folder."""
        return (found := _MARK.search(path)) is not None and found[1] != self.mark

    def reaches(self, path: str) -> bool:
        if (own := account_of(self.uri)) and account_of(path) not in (None, own):
            return False
        known = self.client.fs.protocol
        return scheme_of(path) in ([known] if isinstance(known, str) else known)

    def check_writable(self) -> None:
        if self.is_read_only:
            raise AccessDeniedError(
                "it is production's, and a development lake only reads it. Materialize the asset first.",
                self.uri,
            )

    def own(self, path: str) -> str:
        self.check_writable()
        if not self.owned(path):
            raise DamagedTableError(
                f"its metadata leads to {path}, outside its folder, which is never changed. Correct it.",
                self.uri,
            )
        return self.resolve(path)

    def resolve(self, path: str) -> str:
        if not is_absolute(path):
            return f"{self.root}/{path}"
        if not self.reaches(path):
            raise StorageError(
                f"its file {path} is on another file system. "
                "Copy the file into the table with its own engine.",
                self.uri,
            )
        return self.client.fs._strip_protocol(canonical(path))

    @contextmanager
    def attempt(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except LakeError:
            raise
        except Exception as error:  # Each client has its own family of errors.
            if isinstance(error, FileNotFoundError) and action not in ("write", "connect to"):
                raise MissingFileError(
                    f"the file {path} is missing. It was expired, vacuumed or deleted: "
                    "read a newer version, or restore the file from a backup.",
                    self.uri,
                ) from None
            fs = None if action == "connect to" else self.client.fs
            words, cause = redacted(error, {**getattr(fs, "storage_options", {}), **self._options})
            raise (AccessDeniedError if _is_denial(error) else StorageError)(
                f"could not {action} {path} ({words}). Check the storage and its credentials, and retry.",
                self.uri,
            ) from cause


def _file_url(path: str) -> str:
    return f"file:///{path.removeprefix('/')}"


def _is_denial(error: Exception) -> bool:
    """As the disk and s3fs, adlfs, and gcsfs say it."""
    is_refused = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS
    return is_refused or getattr(error, "status_code", None) == 403 or str(error).startswith("Forbidden")
