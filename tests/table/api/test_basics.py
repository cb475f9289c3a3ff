import pickle
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dagster_lake import (
    ConstraintError,
    InputError,
    SchemaError,
    TableExistsError,
    TableNotFoundError,
    VersionNotFoundError,
    create_table,
    open_table,
)
from tests.checks import assert_others_agree, assert_rows, data_files_read, tuples, untouched

ROWS = pl.DataFrame({"id": [1, 2, 3, 4], "part": ["a", "a", "b", None], "x": [1.5, None, 3.5, 4.5]})


@pytest.mark.parametrize(
    "form",
    [
        pl.DataFrame.lazy,
        pl.DataFrame.to_arrow,
        pl.DataFrame.to_pandas,
        lambda rows: rows.to_arrow().to_reader(),
    ],
)
def test_any_kind_of_frame_is_appended(make_table, form):
    table = make_table(ROWS.clear(), partition_by="part")
    assert table.append(form(ROWS)).rows_inserted == 4
    assert_rows(open_table(table.uri).scan(), ROWS)
    assert_others_agree(table)


def test_a_named_pandas_index_is_a_column(make_table):
    table = make_table(pl.DataFrame(schema={"id": pl.Int64, "x": pl.Int64}))
    table.append(pd.DataFrame({"id": [7], "x": [1]}).set_index("id"))
    assert tuples(table.scan()) == [(7, 1)]
    with pytest.raises(SchemaError, match="index with no name"):
        table.append(pd.DataFrame({"id": [8], "x": [1]}, index=pd.date_range("2024", periods=1)))


def test_a_missing_table_and_an_existing_one_are_errors(tmp_path, make_table):
    with pytest.raises(TableNotFoundError, match="nowhere"):
        open_table(tmp_path / "nowhere")
    table = make_table(ROWS)
    with untouched(table), pytest.raises(TableExistsError, match=table.uri):
        create_table(table.uri, ROWS.schema)


def test_a_password_in_the_location_is_refused_and_not_repeated():
    with pytest.raises(InputError) as raised:
        open_table("memory://user:hunter2@bucket/table")
    assert "hunter2" not in str(raised.value)


def test_a_scan_is_pinned_when_it_is_made(make_table):
    table = make_table(ROWS)
    first, scan = table.version, table.scan()
    open_table(table.uri).overwrite(ROWS.head(1))
    assert_rows(scan, ROWS)
    assert_rows(table.scan(version=first), ROWS)
    assert_rows(table.scan(), ROWS.head(1))


def test_reading_at_a_time(make_table):
    table = make_table(ROWS)
    table.delete("id = 1")
    for entry in table.history():
        assert table.snapshot(timestamp=entry.timestamp).version == entry.version
    newest, before = table.history()[:2]
    assert (
        table.snapshot(timestamp=(newest.timestamp - timedelta(microseconds=1)).isoformat()).version
        == before.version
    )
    with pytest.raises(VersionNotFoundError, match="available"):
        table.snapshot(timestamp=datetime(2001, 1, 1, tzinfo=UTC))
    with pytest.raises(VersionNotFoundError, match="available"):
        table.snapshot(version=12345)


def test_history_tells_what_each_commit_did(make_table):
    table = make_table(ROWS, primary_key="id")
    table.merge(ROWS.tail(2).with_columns(pl.col("id") + 1))
    table.delete("id < 3")
    told = [(e.operation, e.rows_inserted, e.rows_updated, e.rows_deleted) for e in table.history()]
    assert told[:3] == [("delete", 0, 0, 2), ("merge", 1, 1, 0), ("append", 4, 0, 0)]


@pytest.mark.parametrize(
    ("where", "files"),
    [
        (pl.col("id") == 25, 1),
        (pl.col("id").is_between(5, 15), 2),
        (pl.col("id").is_in([1, 39]), 2),
        (~(pl.col("id") < 30), 1),
        ((pl.col("id") < 5) | (pl.col("name") == "n35"), 2),
        (pl.col("name").str.starts_with("n2"), 1),
        (pl.col("day") == date(2024, 1, 2), 1),
        (pl.col("day").dt.day() % 2 == 0, 2),
        (pl.col("name").is_null(), 0),
        (pl.col("point").struct.field("y") > 29, 1),
    ],
)
def test_files_that_cannot_match_are_skipped(make_table, where, files):
    rows = pl.DataFrame({"id": range(40)}).with_columns(
        name=pl.format("n{}", pl.col("id").cast(pl.String).str.zfill(2)),
        day=pl.date(2024, 1, pl.col("id") // 10 + 1),
        point=pl.struct(y="id"),
    )
    table = make_table(rows, partition_by="day")
    with data_files_read() as read:
        assert_rows(table.scan().filter(where), rows.filter(where))
    assert len(read) == files


def test_limits_counts_and_python_filters(make_table):
    table = make_table(ROWS)
    table.append(ROWS)
    both = pl.concat([ROWS, ROWS])
    assert table.scan().select(pl.len()).collect().item() == 8
    assert_rows(table.scan().head(5).filter(pl.col("id") == 1), both.head(5).filter(pl.col("id") == 1))
    is_even = pl.col("id").map_batches(lambda ids: ids % 2 == 0, pl.Boolean, is_elementwise=True)
    assert_rows(table.scan().filter(is_even), both.filter(pl.col("id") % 2 == 0))


def test_delete_update_and_partial_overwrite(make_table, row_updates):
    table = make_table(ROWS, row_updates=row_updates)
    assert table.delete(pl.col("x") < 2).rows_deleted == 1
    assert table.update({"x": pl.col("x") * 2, "part": "it's"}, "id = 3").rows_updated == 1
    table.overwrite(pl.DataFrame({"id": [9], "part": ["a"], "x": [0.0]}), where="part = 'a'")
    assert tuples(table.scan()) == [(3, "it's", 7.0), (4, None, 4.5), (9, "a", 0.0)]
    assert_others_agree(table)


def test_sql_compares_dates_and_times_with_text(make_table):
    rows = pl.DataFrame({"day": [date(2024, 1, d) for d in (1, 2, 3)]})
    table = make_table(rows.with_columns(at=pl.col("day").cast(pl.Datetime("us", "UTC"))))
    assert table.delete("day = '2024-01-01'").rows_deleted == 1
    assert table.delete("at > '2024-01-02T12:00:00Z' OR day IN ('1999-01-01')").rows_deleted == 1
    assert tuples(table.scan(), "day") == [(date(2024, 1, 2),)]


def test_update_takes_python_numbers_that_fit(make_table):
    table = make_table(pl.DataFrame({"n": [1], "d": ["1.00"]}).cast({"n": pl.Int32, "d": pl.Decimal(5, 2)}))
    table.update({"n": 7, "d": 2.5}, "n = 1")
    assert table.scan().collect().row(0) == (7, 2.5)
    for values in ({"n": 2**31}, {"n": 1.5}, {"d": 0.001}, {"n": "seven"}, {"nope": 1}):
        with untouched(table), pytest.raises(SchemaError, match=f"'{next(iter(values))}'"):
            table.update(values, "n = 7")


@pytest.mark.parametrize("where", ["nope = 1", "id +", "id", pl.col("id") > pl.col("id").mean(), 5])
def test_a_bad_condition_is_refused(make_table, where):
    table = make_table(ROWS)
    with untouched(table), pytest.raises(InputError, match=table.uri):
        table.delete(where)


def test_an_overwrite_refuses_rows_outside_its_condition(make_table):
    table = make_table(ROWS)
    with untouched(table), pytest.raises(ConstraintError, match="'part': 'b'"):
        table.overwrite(ROWS, where="part = 'a'")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS.rename({"part": "prat"}), "'prat'.*Did you mean 'part'"),
        (ROWS.drop("x"), "lacks 'x'"),
        (ROWS.cast({"id": pl.String}), "'id' is int64 in the table and string in the frame"),
        (ROWS.cast({"id": pl.Float64}), "'id' is int64 in the table and float64"),
        (pl.DataFrame(), "no columns"),
    ],
)
@pytest.mark.parametrize("write", ["append", "overwrite", "merge"])
def test_a_frame_that_does_not_fit_is_refused_by_column(make_table, write, rows, message):
    table = make_table(ROWS, primary_key="id")
    with untouched(table), pytest.raises(SchemaError, match=message):
        getattr(table, write)(rows)


def test_a_source_that_fails_midway_leaves_nothing(make_table):
    rows = pl.DataFrame({"id": range(200_000)})
    table = make_table(rows.clear())

    def batches():
        yield from rows.to_arrow().to_batches()
        raise RuntimeError("the source broke")

    with untouched(table), pytest.raises(RuntimeError, match="the source broke"):
        table.append(pa.RecordBatchReader.from_batches(rows.to_arrow().schema, batches()))


def test_a_write_that_changes_nothing_commits_nothing(make_table):
    table = make_table(ROWS, primary_key="id")
    with untouched(table):
        results = [
            table.append(ROWS.clear()),
            table.merge(ROWS.clear()),
            table.merge(ROWS, skip_unchanged=True),
            table.delete("id = 99"),
            table.update({"x": 1}, "id = 99"),
            table.compact(),
        ]
    assert {(result.committed, result.version) for result in results} == {(False, table.version)}
    assert not table.restore(table.version).committed


def test_an_empty_frame_empties_what_it_overwrites(make_table):
    table = make_table(ROWS)
    assert table.overwrite(ROWS.clear()).rows_deleted == 4
    assert table.scan().collect().equals(ROWS.clear())
    assert_others_agree(table)


def test_restore_brings_back_rows_as_a_new_commit(make_table, row_updates):
    table = make_table(ROWS, row_updates=row_updates)
    good = table.version
    bad = table.delete("id = 2").version
    table.append(ROWS)
    table.restore(good)
    assert_rows(table.scan(), ROWS)
    assert table.scan(version=bad).collect().height == 3
    assert table.holds() == []
    assert_others_agree(table)


def test_slices_can_be_sent_to_another_process(make_table, row_updates):
    table = make_table(ROWS, row_updates=row_updates)
    table.delete("id = 2")
    state = table._handle.head()
    [file_slice] = pickle.loads(pickle.dumps(state.slices()))
    ids = file_slice.blocks(state.metadata.schema)[0].read()["id"]
    assert [ids[position].as_py() for position in file_slice.live_positions()] == [1, 3, 4]


def test_a_scan_can_be_pickled_as_dagsters_default_io_manager_does(make_table):
    table = make_table(ROWS)
    for _ in range(11):  # Past a checkpoint.
        table.overwrite(ROWS)
    assert_rows(pickle.loads(pickle.dumps(open_table(table.uri).scan())), ROWS)


def test_any_fsspec_file_system_will_do(format, tmp_path):
    table = create_table(f"memory://{tmp_path}/table", ROWS.schema, format=format, primary_key="id")
    for _ in range(11):
        table.merge(ROWS)
    table.expire(timedelta(0), force=True)
    assert_rows(open_table(table.uri).scan(), ROWS)
    assert not list(tmp_path.iterdir())


def test_the_table_layer_does_not_load_dagster():
    script = "import sys; from dagster_lake import open_table; print('dagster' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_rows_count_although_no_column_of_theirs_is_read(make_table, row_updates):
    table = make_table(pl.DataFrame({"id": range(5)}), row_updates=row_updates)
    table.delete("id = 0")
    one = pl.LazyFrame({"name": ["x"]})
    for rows, count in (
        (table.scan(), 4),
        (table.scan().filter(pl.col("id") > 2), 2),
        (table.changes().upserts, 4),
    ):
        assert one.join(rows, how="cross").select("name").collect().height == count
        assert rows.join(rows, how="cross").select(pl.len()).collect().item() == count**2


def test_a_folder_named_like_a_parquet_file_opens(folder, format):
    rows = pl.DataFrame({"id": [1]})
    create_table(f"{folder}/table.parquet", rows.schema, format).append(rows)
    (folder / "plain.parquet").mkdir()
    with (folder / "plain.parquet" / "part-0.parquet").open("wb") as file:
        rows.write_parquet(file)
    for name in ("table", "plain"):
        assert_rows(open_table(f"{folder}/{name}.parquet").scan(), rows)
    with pytest.raises(InputError, match="one Parquet file"):
        open_table(f"{folder}/plain.parquet/part-0.parquet")
