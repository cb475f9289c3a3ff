"""S3 through s3fs, with one request for each call.

Its own `ls` and `info` ask again after a miss, hide some failures, and cannot start a listing at a name.
"""

import inspect
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from dagster_lake.model.errors import NoListingError
from dagster_lake.storage.clients.generic import Client, Entry, Names
from dagster_lake.storage.parallel import ordered_map

_CONTESTED_TRIES = 6
_MOST_KEYS = 1000
"""That one request lists or deletes."""
_FIRST_KEYS = 8
"""A listing cannot be told where to end, so one that has an end starts with a short page."""
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
"""How their names end, and those of their access points."""


class S3Client(Client):
    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._directory_buckets, self._table_buckets = set[str](), set[str]()
        """Those that have shown themselves as such."""

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        return self.fs.cat_file(path, start=start, end=end, **self._in_one_request)

    @cached_property
    def _in_one_request(self) -> dict[str, int]:
        """Since 2026.3, s3fs asks for a file's size first unless it is told so."""
        is_known = "max_concurrency" in inspect.signature(self.fs.cat_file).parameters
        return {"max_concurrency": 1} if is_known else {}

    def entry(self, path: str) -> Entry:
        bucket, _, key = path.partition("/")
        found = self.fs.call_s3(
            "head_object", self.fs.s3_additional_kwargs, Bucket=bucket, Key=key, **self.fs.req_kw
        )
        return Entry(key.rpartition("/")[2], found["ContentLength"], found["LastModified"], _tag(found))

    def lists_in_order(self, path: str) -> bool:
        """A directory bucket does not, and can list only a whole folder."""
        bucket = path.partition("/")[0]
        return not bucket.endswith(_DIRECTORY_BUCKETS) and bucket not in self._directory_buckets

    def listing(self, folder: str, wanted: Names) -> tuple[list[Entry], list[str]]:
        with self._unless_table_bucket(folder):
            if self.lists_in_order(folder):
                try:
                    return self._listing(folder, wanted)
                except OSError as error:
                    if _status(error) != 501:
                        raise
                    self._directory_buckets.add(folder.partition("/")[0])
            files, folders = self._listing(folder, Names())
        own = sorted((each for each in files if wanted.has(each.name)), key=lambda each: each.name)
        return own[: wanted.enough], folders

    @contextmanager
    def _unless_table_bucket(self, path: str) -> Iterator[None]:
        refusal = NoListingError(
            "its storage neither lists nor deletes files. Leave expiry and the removal of orphans to the "
            "service, as S3 Tables does both by itself."
        )
        if (bucket := path.partition("/")[0]) in self._table_buckets:
            raise refusal
        try:
            yield
        except OSError as error:
            if _status(error) != 405:
                raise
            self._table_buckets.add(bucket)
            raise refusal from error

    def _listing(self, folder: str, wanted: Names) -> tuple[list[Entry], list[str]]:
        bucket, _, prefix = f"{folder}/".partition("/")
        files, folders = list[Entry](), list[str]()
        asked = {"Bucket": bucket, "Prefix": prefix + wanted.prefix, "Delimiter": "/", **self.fs.req_kw}
        start: dict[str, Any] = {"StartAfter": prefix + wanted.after} if wanted.after else {}
        if size := wanted.enough or (wanted.before and _FIRST_KEYS):
            start["MaxKeys"] = min(int(size), _MOST_KEYS)
        while True:
            page = self.fs.call_s3("list_objects_v2", **asked, **start)
            folders += [each["Prefix"][len(prefix) : -1] for each in page.get("CommonPrefixes", ())]
            files += [
                Entry(each["Key"][len(prefix) :], each["Size"], each["LastModified"], _tag(each))
                for each in page.get("Contents", ())
            ]
            is_past = wanted.before and files and files[-1].name >= wanted.before
            if not page.get("IsTruncated") or is_past or (wanted.enough and len(files) >= wanted.enough):
                return [each for each in files if wanted.has(each.name)][: wanted.enough], folders
            start = {"ContinuationToken": page["NextContinuationToken"]}

    def put(self, path: str, data: bytes) -> str | None:
        return _tag(self.fs.pipe_file(path, data, **self.fs.s3_additional_kwargs))

    def put_if_absent(self, path: str, data: bytes) -> str | None:
        tries = 0
        while True:
            tries += 1
            try:
                return _tag(self.fs.pipe_file(path, data, mode="create", **self.fs.s3_additional_kwargs))
            except OSError as error:
                status = _status(error)
                if status == 412:
                    raise FileExistsError(path) from error
                # 409 says that another put is under way, and not how that will end.
                if status != 409 or tries == _CONTESTED_TRIES:
                    raise
            time.sleep(random.uniform(0, 0.05 * 2**tries))

    def delete(self, paths: Sequence[str]) -> None:
        plain = sorted(path for path in paths if path.isprintable())  # XML cannot spell the others.
        buckets = [list(own) for _, own in groupby(plain, lambda path: path.partition("/")[0])]
        batches = [own[at : at + _MOST_KEYS] for own in buckets for at in range(0, len(own), _MOST_KEYS)]
        batches += ([path] for path in paths if not path.isprintable())
        with self._unless_table_bucket(paths[0] if paths else ""):
            list(ordered_map(self._delete_batch, batches, self.io_concurrency))

    def _delete_batch(self, paths: Sequence[str]) -> None:
        if len(paths) == 1:
            self._delete_one(paths[0])
            return
        objects = {"Objects": [{"Key": path.partition("/")[2]} for path in paths], "Quiet": True}
        bucket = paths[0].partition("/")[0]
        reply = self.fs.call_s3("delete_objects", Bucket=bucket, Delete=objects, **self.fs.req_kw)
        # The request succeeds even if no file was deleted.
        for failure in reply.get("Errors", ()):
            if (code := failure.get("Code")) != "NoSuchKey":
                error_class = PermissionError if code == "AccessDenied" else OSError
                raise error_class(f"{failure.get('Key')}: {code}, {failure.get('Message')}")

    def delete_folder(self, path: str) -> None:
        files, folders = self.listing(path, Names())
        self.delete([f"{path}/{each.name}" for each in files])
        for name in folders:
            self.delete_folder(f"{path}/{name}")

    def check_bucket(self, path: str) -> None:
        with suppress(PermissionError):  # A key may be limited to one prefix.
            self.fs.call_s3("head_bucket", Bucket=path.partition("/")[0])


def _status(error: OSError) -> int | None:
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")


def _tag(reply: Any) -> str | None:
    return (reply or {}).get("ETag", "").strip('"') or None
