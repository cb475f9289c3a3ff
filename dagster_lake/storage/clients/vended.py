"""A bucket that is reached with a catalog's credentials, which run out."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from tempfile import NamedTemporaryFile
from threading import Lock
from typing import Any, TypeVar

from dagster_lake.model.errors import LakeError
from dagster_lake.storage.clients.generic import Client, Entry, Names

_Result = TypeVar("_Result")

_MOST_CLIENTS = 32
_clients = OrderedDict[Hashable, Client]()
"""By table. A client is slow to make, so each serves until it fails, whatever was vended since."""
_lock = Lock()


class VendedClient(Client):
    """A request that fails is made once more with new credentials."""

    def __init__(self, table: Hashable, connect: Callable[[], Client], renew: Callable[[], Client]) -> None:
        """`connect` uses the credentials at hand, and `renew` asks for others. Workers get both by pickle."""
        self._table, self._connect, self._renew = table, connect, renew

    @property
    def fs(self) -> Any:
        return self._current().fs

    @property
    def identity(self) -> Hashable:
        return self._table

    def _current(self, failed: Client | None = None) -> Client:
        with _lock:  # Of the threads that fail together, one renews.
            if (client := _clients.get(self._table)) in (None, failed):
                client = _clients[self._table] = self._renew() if failed else self._connect()
            assert client is not None
            _clients.move_to_end(self._table)
            while len(_clients) > _MOST_CLIENTS:
                _clients.popitem(last=False)
            return client

    def _renewing(self, request: Callable[[Client], _Result]) -> _Result:
        client = self._current()
        try:
            return request(client)
        except (FileNotFoundError, FileExistsError, LakeError):
            raise
        except Exception:  # Each store tells of expiry in its own way, and the reply to a HEAD not at all.
            return request(self._current(failed=client))

    def read(self, path: str, start: int | None, end: int | None) -> bytes:
        return self._renewing(lambda client: client.read(path, start, end))

    def entry(self, path: str) -> Entry:
        return self._renewing(lambda client: client.entry(path))

    def listing(self, folder: str, wanted: Names) -> tuple[list[Entry], list[str]]:
        return self._renewing(lambda client: client.listing(folder, wanted))

    def lists_in_order(self, path: str) -> bool:
        return self._current().lists_in_order(path)

    def create(self, path: str) -> Any:
        """It waits on disk, since an upload that has begun cannot change its credentials."""
        return NamedTemporaryFile()

    def finish(self, file: Any, path: str) -> None:
        with file:
            file.flush()
            self._renewing(lambda client: client.fs.put_file(file.name, path))

    def put(self, path: str, data: bytes) -> str | None:
        return self._renewing(lambda client: client.put(path, data))

    def put_if_absent(self, path: str, data: bytes) -> str | None:
        return self._renewing(lambda client: client.put_if_absent(path, data))

    def delete(self, paths: Sequence[str]) -> None:
        self._renewing(lambda client: client.delete(paths))

    def delete_folder(self, path: str) -> None:
        self._renewing(lambda client: client.delete_folder(path))

    def check_bucket(self, path: str) -> None:
        """The credentials are for one table, and the catalog knows its place."""
