"""Assertions that many tests share, and the other engines that judge what we write."""

import re
from collections import Counter
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import duckdb
import fsspec
import polars as pl
import pyarrow as pa
from deltalake import DeltaTable
from hudi import HudiFileGroupReader, HudiReadOptions, HudiTable
from pyiceberg.table import StaticTable
from upath import UPath

from dagster_lake import open_table
from dagster_lake.storage.store import Store


def bag(rows):
    """The rows as a multiset, where NaN equals NaN and column order is ignored."""
    frame = rows.collect() if isinstance(rows, pl.LazyFrame) else pl.DataFrame(rows)
    return Counter(repr(sorted(row.items())) for row in frame.to_dicts())


def assert_rows(actual, expected):
    assert bag(actual) == bag(expected)


def tuples(rows, *names):
    return sorted(rows.select(names or pl.all()).collect().rows(), key=repr)


def duckdb_with(*extensions):
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in extensions:
        [extension] = Path(str(files(f"duckdb_extension_{name}"))).rglob(f"{name}.duckdb_extension")
        connection.load_extension(str(extension))
    connection.execute("SET TimeZone = 'UTC'")
    return connection


@cache
def _duckdb():
    return duckdb_with("avro", "delta", "iceberg")


def duckdb_rows(table):
    is_moved = table.format == "iceberg" and table._handle.head().reader.files.is_moved
    query = f"SELECT * FROM {table.format}_scan(?{', allow_moved_paths = true' * is_moved})"
    return _duckdb().execute(query, [table.uri]).to_arrow_table()


def deltalake_rows(table):
    return pa.table(DeltaTable(table.uri).scan().read_all())


def pyiceberg_table(table):
    if not table.uri.startswith("s3"):
        return StaticTable.from_metadata(table.uri)
    names = {"endpoint": "endpoint_url", "access-key-id": "key", "secret-access-key": "secret"}
    settings = {f"s3.{name}": fsspec.config.conf["s3"][ours] for name, ours in names.items()}
    own = {"s3.region": "us-east-1", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    return StaticTable.from_metadata(table.uri, settings | own)


def pyiceberg_rows(table):
    return pyiceberg_table(table).scan().to_arrow()


def hudi_rows(table, options=None):
    if pa.timestamp("us") in table.schema.types:
        # Its table reader panics on a zoneless timestamp, so it is handed the slices.
        slices = [group.paths for group in table._handle.head().groups]
        batches = [
            HudiFileGroupReader(table.uri).read_file_slice_from_paths(base, logs) for base, *logs in slices
        ]
    else:
        batches = HudiTable(table.uri).read(options or HudiReadOptions())
    rows = pa.Table.from_batches(batches) if batches else HudiTable(table.uri).get_schema().empty_table()
    return rows.select([name for name in rows.column_names if not name.startswith("_hoodie_")])


OTHER_READERS = {
    "delta": [deltalake_rows, duckdb_rows],
    "iceberg": [pyiceberg_rows, duckdb_rows],
    "hudi": [hudi_rows],
}


def read_elsewhere(read, table):
    """Not every engine reaches every emulator, so those read a download of a bucket's table."""
    if "://" not in table.uri or (read is pyiceberg_rows and table.uri.startswith("s3")):
        return read(table)
    with TemporaryDirectory() as folder:
        fsspec.url_to_fs(table.uri, use_listings_cache=False)[0].get(f"{table.uri}/", folder, recursive=True)
        return (duckdb_rows if read is pyiceberg_rows else read)(open_table(folder))


def assert_others_agree(table):
    for read in OTHER_READERS[table.format]:
        ours, theirs = table.scan().collect(), pl.DataFrame(read_elsewhere(read, table))
        if read is pyiceberg_rows:  # It reads a null list of structs as an empty one, which DuckDB does not.
            lists = pl.selectors.list(pl.selectors.struct())
            ours, theirs = (each.with_columns(lists.fill_null([])) for each in (ours, theirs))
        assert theirs.columns == ours.columns, read.__name__
        if ours.height < 1000:
            assert bag(theirs) == bag(ours), read.__name__
        else:
            assert theirs.cast(ours.schema).sort(pl.all()).equals(ours.sort(pl.all())), read.__name__


def data_files(table):
    """Those on disk, whether or not a version has them."""
    paths = (Path(str(path).removeprefix(f"{table.uri}/")) for path in files_of(table))
    return [
        path
        for path in paths
        if re.match(r"part-.*parquet$|.*-0_.*(parquet|\.log\.[-_0-9]+)$", path.name) or "drafts" in path.parts
    ]


def path_in(table, *parts):
    return (
        UPath(table.uri, *parts, use_listings_cache=False) if "://" in table.uri else Path(table.uri, *parts)
    )


def files_of(table):
    if "://" not in table.uri:
        return {path: path.stat().st_size for path in Path(table.uri).rglob("*") if path.is_file()}
    fs, root = fsspec.url_to_fs(table.uri, use_listings_cache=False)
    found = fs.find(root, detail=True).items()
    return {path_in(table, path.removeprefix(f"{root}/")): info["size"] for path, info in found}


@contextmanager
def untouched(table):
    before = files_of(table)
    yield
    assert files_of(table) == before


@contextmanager
def data_files_read():
    """The data files that are opened inside the block."""
    opened, real = set(), Store.reader

    def reader(store, path, size=None):
        if not path.startswith("_") and "-deletes." not in path:
            opened.add(path)
        return real(store, path, size)

    with patch.object(Store, "reader", reader):
        yield opened


@contextmanager
def before_publish(table, interloper):
    """Run another writer just before the table's next commit is published."""
    format, pending = table._handle.format, [interloper]
    real = format.publish

    def publish(*arguments):
        while pending:
            pending.pop()()
        return real(*arguments)

    with patch.object(format, "publish", publish):
        yield
    assert not pending
