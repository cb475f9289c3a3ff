"""Fail each storage call of each operation in turn."""

import errno
import shutil
import zlib
from collections import Counter
from copy import copy
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Lock

import fsspec
import polars as pl
import pyarrow as pa
import pytest

from dagster_lake import (
    CommitUnknownError,
    LakeError,
    TableExistsError,
    TableNotFoundError,
    create_table,
    open_table,
)
from dagster_lake.formats.hudi.write import lock
from dagster_lake.storage import location
from dagster_lake.storage.cache.memory import MEMORY
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.transaction.commit import CommitOptions, commit
from dagster_lake.table.transaction.idempotency import WriteIdentity
from dagster_lake.table.write import alter
from dagster_lake.table.write.append import Append
from dagster_lake.table.write.delete_update import Update
from tests.checks import OTHER_READERS, bag, read_elsewhere
from tests.safety.effort import IS_STRESS, report

NOW = {"older_than": timedelta(0), "force": True}
WRITES = ["create", "write", "finish", "put", "put_new", "put_if_absent"]
CHANGES = [*WRITES, "delete", "delete_folder"]
CALLS = [*CHANGES, "read", "entry", "listing"]


class Faults:
    """Makes a client's calls fail. The files in a local folder look like a bucket's."""

    def __init__(self, mode=None, at=None):
        self.calls, self._mode, self._at, self._lock = [], mode, at, Lock()

    def client(self, real):
        client = copy(real)
        client.is_local = False
        client.create = lambda path: self._File(real.create(path), self)
        for name in set(CALLS) - {"write"}:
            setattr(client, name, self.failing(name, getattr(client, name)))
        return client

    def failing(self, name, call):
        def fail(*arguments):
            if name == "put_if_absent" and arguments[0].endswith("/probe"):
                return call(*arguments)
            with self._lock:
                self.calls.append(name)
                is_hit, is_past = len(self.calls) == self._at, bool(self._at) and len(self.calls) >= self._at
            if (is_hit and self._mode == "before") or (is_past and self._mode == "outage"):
                raise ConnectionError("refused")
            if is_past and self._mode == "full" and name in WRITES:
                raise OSError(errno.ENOSPC, "No space left on device")
            result = call(*arguments)
            if is_hit and self._mode == "after":
                raise TimeoutError("the reply was lost")
            return result

        return fail

    class _File:
        def __init__(self, file, faults):
            self._file, self.write = file, faults.failing("write", file.write)

        def __getattr__(self, name):
            return getattr(self._file, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()


def rows(ids, v):
    return pl.DataFrame({"id": list(ids), "v": v})


def once(write):
    """As a step does it. The others may simply be done twice."""
    identity = WriteIdentity("the write", datetime.now(UTC))
    return lambda uri: commit(open_table(uri)._handle, write(), CommitOptions(identity=identity))


def restore(uri):
    table = open_table(uri)
    table.restore(next(each.version for each in table.history() if each.rows_inserted == 200))


OPERATIONS = {
    "append": once(lambda: Append(Rows.of(rows([1000], 9)), "strict")),
    "update": once(lambda: Update({"v": pl.col("v") + 1}, "id < 5")),
    "merge": lambda uri: open_table(uri).merge(rows([3, 4, 999], 9), sequence_by="v", delete_when="id = 4"),
    "delete": lambda uri: open_table(uri).delete("id > 150"),
    "overwrite": lambda uri: open_table(uri).overwrite(rows([1], 9)),
    "alter": once(
        lambda: alter.Alter(lambda table: alter.add_columns(table, pa.schema({"w": pa.int64()}), ()))
    ),
    "restore": restore,
    "compact": lambda uri: open_table(uri).compact(purge=True),
    "expire": lambda uri: open_table(uri).expire(**NOW),
    "orphans": lambda uri: open_table(uri).remove_orphans(**NOW),
    "scan": lambda uri: open_table(uri).scan().collect(),
}


def contents(folder):
    fs, root = fsspec.url_to_fs(folder, use_listings_cache=False)
    return fs.cat(paths) if (paths := fs.find(root)) else {}


def put_back(folder, template):
    """A disk keeps the files' times. A bucket cannot."""
    if "://" not in folder:
        shutil.rmtree(folder)
        shutil.copytree(f"{folder} as it was", folder)
        return
    fs, now = fsspec.url_to_fs(folder, use_listings_cache=False)[0], contents(folder)
    Store(folder).delete(path.partition("/table/")[2] for path in now.keys() - template.keys())
    fs.pipe({path: content for path, content in template.items() if now.get(path) != content})


def seen(uri, or_else=None):
    """The rows, on which another engine agrees. DuckDB goes by Iceberg's hint, which may lag."""
    try:
        table = open_table(uri)
    except TableNotFoundError:
        return None
    ours = table.scan().collect()
    if ours.height:
        assert bag(read_elsewhere(OTHER_READERS[table.format][-1], table)) in (
            bag(ours),
            table.format == "iceberg" and or_else,
        )
    return bag(ours)


@pytest.mark.parametrize("where", ["disk", pytest.param("s3", marks=pytest.mark.part("stores"))])
@pytest.mark.parametrize("name", [*OPERATIONS, "create"])
def test_after_any_fault_the_table_is_old_or_new_and_a_retry_lands_once(
    place, where, format, name, monkeypatch
):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.05)
    monkeypatch.setattr("dagster_lake.table.transaction.publish._PUBLISH_PAUSE_SECONDS", 0)
    uri, real = str(place(where) / "table"), location.connect

    def create(uri):
        try:
            create_table(uri, rows([0], 0).schema, format, "id", table_properties=few)
        except TableExistsError:
            assert open_table(uri).primary_key == ["id"]

    few = {"delta.checkpointInterval": "3"} if format == "delta" else {}
    few |= {"hoodie.keep.min.commits": "2", "hoodie.keep.max.commits": "3"} if format == "hudi" else {}
    if name != "create":
        create(uri)
        table = open_table(uri)
        table.append(rows(range(200), 0))
        table.merge(rows([1, 2], 1), sequence_by="v", delete_when="id = 2")
        table.compact(purge=True)
        table.merge(rows([5], 1))
        table.append(rows([200], 0))
    if where == "disk":
        Path(uri).mkdir(exist_ok=True)
        shutil.copytree(uri, f"{uri} as it was")
    operation, template = OPERATIONS.get(name, create), contents(uri)

    def attempt(faults):
        put_back(uri, template)
        MEMORY.clear()
        with monkeypatch.context() as patch:
            patch.setattr(location, "connect", lambda *arguments: faults.client(real(*arguments)))
            try:
                operation(uri)
            except LakeError as error:
                return error
        return None

    old, clean = seen(uri), Faults()
    assert attempt(clean) is None
    new, outcomes = seen(uri), Counter()
    modes = {"before": CALLS, "after": CHANGES, "outage": CHANGES, "full": ["create", "put", "put_if_absent"]}
    trials = [(mode, at) for at, call in enumerate(clean.calls, 1) for mode in modes if call in modes[mode]]
    trials.sort(key=lambda trial: zlib.crc32(repr([name, trial]).encode()))
    trials = trials if IS_STRESS else trials[: 3 if where == "disk" else 10]
    for mode, at in trials:
        error, case = attempt(Faults(mode, at)), (mode, at, clean.calls[at - 1])
        outcomes["succeeded" if error is None else type(error).__name__] += 1
        if error and not set(clean.calls[:at]) & set(CHANGES) and contents(uri) == template:
            continue
        allowed = [new] if error is None else [old, new] if isinstance(error, CommitUnknownError) else [old]
        assert seen(uri, old) in allowed, (case, error)
        operation(uri)
        assert seen(uri) == new, (case, error)
        open_table(uri).remove_orphans(**NOW)
        assert bag(open_table(uri).scan()) == new, (case, error)
    report(f"faults {format} {where} {name}", trials=len(trials), **outcomes)
