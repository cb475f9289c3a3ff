"""A folder of Parquet files is a table, and can become a Delta or Iceberg one where it is."""

from datetime import UTC, date, datetime, timedelta

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dagster_lake import (
    InputError,
    SchemaError,
    TableExistsError,
    TableNotFoundError,
    UnsupportedError,
    VersionNotFoundError,
    convert_table,
    open_table,
)
from tests.checks import assert_others_agree, assert_rows, data_files_read, files_of, tuples, untouched

ROWS = pl.DataFrame(
    {
        "id": [1, 2, 3, 4],
        "at": datetime(2025, 1, 1, tzinfo=UTC),
        "tags": [["a"], [], None, ["b", "c"]],
        "place": [{"zip": "007"}] * 4,
        "region": ["e u", "a/b=c%", None, "007"],
        "day": [date(2025, 1, day) for day in (1, 1, 2, 3)],
    }
)
WRITERS = {
    "polars": lambda folder: ROWS.write_parquet(folder, partition_by=["region", "day"]),
    "pyarrow": lambda folder: pq.write_to_dataset(ROWS.to_arrow(), folder, ["region", "day"]),
    "duckdb": lambda folder: duckdb.execute(
        f"COPY (FROM ROWS) TO '{folder}' (FORMAT parquet, PARTITION_BY (region, day))"
    ),
}
TARGETS = ["delta", "iceberg"]


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(columns).write_parquet(path)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_partitioned_folder_is_read_pruned_and_never_written(tmp_path, writer):
    WRITERS[writer](tmp_path)
    (tmp_path / "_SUCCESS").touch()
    write(tmp_path / "_temporary" / "0.parquet", id=[9])
    table = open_table(tmp_path)
    assert (table.format, table.version, table.partition_by) == ("parquet", None, ["region", "day"])
    assert table.history() == []
    assert_rows(table.scan(), ROWS)
    for condition, id in ((pl.col("region") == "007", 4), (pl.col("id") == 2, 2)):
        rows = table.scan().filter(condition)
        with data_files_read() as opened:
            assert tuples(rows, "id") == [(id,)]
        assert len(opened) == 1
    with untouched(table):
        for change in (lambda: table.append(ROWS), table.compact, table.expire, table.remove_orphans):
            with pytest.raises(UnsupportedError, match=r"read-only.*convert_table"):
                change()
    with pytest.raises(VersionNotFoundError, match="no history"):
        table.scan(0)


def test_files_with_other_columns_are_joined_by_name(tmp_path):
    write(tmp_path / "n=1" / "a.parquet", id=pl.Series([1], dtype=pl.Int32))
    write(tmp_path / "n=02" / "000000_0", name=["b"], ID=[2**40])
    assert tuples(open_table(tmp_path).scan(), "ID", "name", "n") == [(1, None, "1"), (2**40, "b", "02")]
    write(tmp_path / "n=3" / "c.parquet", id=["x"])
    with pytest.raises(SchemaError, match=r"is string in n=3/c.parquet"):
        open_table(tmp_path).scan()
    (tmp_path / "n=3" / "c.parquet").unlink()
    write(tmp_path / "d.parquet", id=[4])
    with pytest.raises(InputError, match=r"d\.parquet is partitioned by nothing"):
        open_table(tmp_path).scan()


@pytest.mark.on_disk
def test_a_lake_and_the_remains_of_a_write_are_no_plain_folders(make_table, tmp_path):
    make_table(pl.DataFrame({"id": [1]}))
    write(tmp_path / "died" / "part-3f2b8a4e-1c9d-4e7a-9b1f-0a2c4d6e8f10.parquet", id=[1])
    for folder in (tmp_path, tmp_path / "died"):
        with pytest.raises(TableNotFoundError):
            open_table(folder)


@pytest.mark.parametrize("format", TARGETS)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_converted_folder_keeps_its_files_and_is_an_ordinary_table(tmp_path, format, writer):
    WRITERS[writer](tmp_path)
    before = files_of(open_table(tmp_path))
    table = convert_table(tmp_path, format, primary_key="id")
    assert {tmp_path / path for path in table.snapshot().files()["path"]} == before.keys()
    assert (open_table(tmp_path).format, table.partition_by) == (format, ["region", "day"])
    assert_rows(table.scan(), ROWS)
    assert_others_agree(table)
    with data_files_read() as opened:
        assert tuples(table.scan().filter(id=2), "id") == [(2,)]
    assert len(opened) == 1

    changed = ROWS.head(1).with_columns(tags=["z"])
    table.merge(changed)
    table.expire(timedelta(0), force=True)
    assert table.remove_orphans(timedelta(0), force=True) == []
    assert len(before.keys() - files_of(table).keys()) == 1
    assert_rows(table.scan(), pl.concat([changed, ROWS.slice(1)]))
    assert_others_agree(table)
    with pytest.raises(TableExistsError):
        convert_table(tmp_path, format)


@pytest.mark.parametrize("format", TARGETS)
@pytest.mark.parametrize("kind", [pl.Datetime("ns"), pl.UInt64])
def test_a_type_that_other_engines_would_misread_is_not_converted(tmp_path, format, kind):
    write(tmp_path / "a.parquet", value=pl.Series([1000]).cast(kind))
    with untouched(open_table(tmp_path)), pytest.raises(UnsupportedError, match=r"'value'.*a\.parquet"):
        convert_table(tmp_path, format)


@pytest.mark.parametrize("format", TARGETS)
def test_names_and_ids_that_other_engines_would_miss_are_not_converted(tmp_path, format):
    write(tmp_path / "a.parquet", v=[[1]])
    write(tmp_path / "b.parquet.gzip", V=[[2]])
    assert tuples(open_table(tmp_path).scan()) == [([1],), ([2],)]
    with pytest.raises(UnsupportedError, match=r"b\.parquet\.gzip has another name"):
        convert_table(tmp_path, format)
    if format == "iceberg":
        element = pa.field("element", pa.int64(), metadata={"PARQUET:field_id": "9"})
        schema = pa.schema([pa.field("v", pa.list_(element), metadata={"PARQUET:field_id": "1"})])
        pq.write_table(pa.table({"v": [[2]]}, schema), tmp_path / "b.parquet.gzip")
        with pytest.raises(UnsupportedError, match="another field id for its inside"):
            convert_table(tmp_path, format)


def test_a_folder_does_not_become_a_hudi_table(tmp_path):
    write(tmp_path / "a.parquet", id=[1])
    with untouched(open_table(tmp_path)), pytest.raises(UnsupportedError, match="hudi table cannot list"):
        convert_table(tmp_path, "hudi")
