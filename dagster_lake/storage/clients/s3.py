"""S3 through s3fs, with one request for each call.

Its own `ls` and `info` ask again after a miss, hide some failures, and cannot start a listing at a name.
"""

import inspect
import random
import time
from contextlib import suppress
from functools import cached_property
from itertools import count

from dagster_lake.storage.clients.generic import Client, Entry, is_between

_CONTESTED_TRIES = 6


class S3Client(Client):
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
        return Entry(key.rpartition("/")[2], found["ContentLength"], found["LastModified"], found.get("ETag"))

    def listing(self, folder: str, after: str, before: str | None) -> tuple[list[Entry], list[str]]:
        bucket, _, prefix = f"{folder}/".partition("/")
        files, folders = list[Entry](), list[str]()
        start = {"StartAfter": prefix + after} if after else {}
        while True:
            page = self.fs.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **start, **self.fs.req_kw
            )
            folders += [each["Prefix"][len(prefix) : -1] for each in page.get("CommonPrefixes", ())]
            files += [
                Entry(each["Key"][len(prefix) :], each["Size"], each["LastModified"], each.get("ETag"))
                for each in page.get("Contents", ())
            ]
            if not page.get("IsTruncated") or (before is not None and files and files[-1].name >= before):
                return [each for each in files if is_between(each.name, after, before)], folders
            start = {"ContinuationToken": page["NextContinuationToken"]}

    def put(self, path: str, data: bytes) -> None:
        self.fs.pipe_file(path, data, **self.fs.s3_additional_kwargs)

    def put_if_absent(self, path: str, data: bytes) -> None:
        for tries in count(1):
            try:
                self.fs.pipe_file(path, data, mode="create", **self.fs.s3_additional_kwargs)
                return
            except OSError as error:
                status = (
                    getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
                )
                if status == 412:
                    raise FileExistsError(path) from error
                # 409 says that another put is under way, and not how that will end.
                if status != 409 or tries == _CONTESTED_TRIES:
                    raise
            time.sleep(random.uniform(0, 0.05 * 2**tries))

    def delete_folder(self, path: str) -> None:
        files, folders = self.listing(path, "", None)
        for each in files:
            self.delete(f"{path}/{each.name}")
        for name in folders:
            self.delete_folder(f"{path}/{name}")

    def check_bucket(self, path: str) -> None:
        with suppress(PermissionError):  # A key may be limited to one prefix.
            self.fs.call_s3("head_bucket", Bucket=path.partition("/")[0])
