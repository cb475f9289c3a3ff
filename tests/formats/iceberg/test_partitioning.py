import io
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest.mock import patch

import fastavro
import polars as pl
import pyarrow.parquet as pq
import pytest

from dagster_lake import InputError, create_table, open_table
from dagster_lake.model.filters.pruning import matching_slices
from dagster_lake.storage.avro import columns as avro_columns
from dagster_lake.storage.avro.files import split_avro
from dagster_lake.storage.store import Store
from tests.checks import assert_others_agree, assert_rows, data_files_read, pyiceberg_table, tuples, untouched

TIMES = [
    datetime(1969, 12, 31, 23, 59, tzinfo=UTC),
    datetime(2017, 11, 16, 22, 31, 8, tzinfo=UTC),
    datetime(2024, 2, 29, tzinfo=UTC),
]
ROWS = pl.DataFrame(
    {
        "n": [-1, 34, 77, None],
        "text": ["", "iceberg", "éclair", None],
        "amount": pl.Series(
            [Decimal("-0.01"), Decimal("14.20"), Decimal("10.65"), None], dtype=pl.Decimal(9, 2)
        ),
        "at": [*TIMES, None],
        "day": [*(time.date() for time in TIMES), None],
    }
)
NO_METRICS = {"write.metadata.metrics.default": "none"}
TERMS = [
    *(f"{unit}(at)" for unit in ("year", "month", "day", "hour")),
    *(f"{unit}(day)" for unit in ("year", "month", "day")),
    *(f"bucket(1000, {name})" for name in ROWS.columns),
    *(f"truncate(2, {name})" for name in ("n", "text", "amount")),
]


@pytest.mark.parametrize("term", TERMS)
def test_a_filter_on_the_source_column_prunes_here_and_in_pyiceberg(make_table, term):
    table = make_table(ROWS, partition_by=term, table_properties=NO_METRICS)
    name = term.rstrip(")").replace("(", " ").split()[-1]
    assert table.partition_by == [term]
    for index, value in enumerate(ROWS[name]):
        literal = pl.lit(value, ROWS.schema[name])
        with data_files_read() as read:
            found = table.scan().filter(pl.col(name).is_null() if value is None else pl.col(name) == literal)
            assert_rows(found, ROWS[index])
        assert len(read) == 1
        if value is not None:
            text = value.isoformat() if isinstance(value, date) else value
            assert pyiceberg_table(table).scan(f"\"{name}\" = '{text}'").to_arrow().num_rows == 1
    assert_others_agree(table)


def test_manifests_that_cannot_match_are_not_read(make_table):
    table = make_table(ROWS[1], partition_by="day(at)")
    table.append(ROWS[2])
    read, real = [], Store.read
    with patch.object(
        Store, "read", lambda store, path, *ends: read.append(path) or real(store, path, *ends)
    ):
        assert_rows(open_table(table.uri).scan().filter(pl.col("at") >= TIMES[2]), ROWS[2])
    assert sum("-m0.avro" in path for path in read) == 1


def test_an_overwrite_reaches_files_of_an_older_spec(make_table, row_updates):
    rows = pl.DataFrame({"c": list("aabb"), "r": list("xyxy"), "v": 0})
    table = make_table(rows, partition_by="c", row_updates=row_updates)
    table.set_layout(partition_by=["c", "r"])
    table.overwrite(rows.head(1).with_columns(v=1), where="c = 'a' AND r = 'x'")
    assert tuples(table.scan()) == [("a", "x", 1), ("a", "y", 0), ("b", "x", 0), ("b", "y", 0)]
    assert_others_agree(table)
    table.set_layout(partition_by=[])
    table.drop_column("r")
    table.delete("v = 0")
    assert tuples(open_table(table.uri).scan()) == [("a", 1)]


def test_a_renamed_source_keeps_its_spec_and_a_term_has_many_spellings(make_table):
    table = make_table(ROWS, partition_by=["days(at)", "bucket(n, 4)"], sort_by="at")
    table.rename_column("at", "time")
    assert (table.partition_by, table.sort_by) == (["day(time)", "bucket(4, n)"], ["time"])
    assert not table.set_layout(["DAY( time )", "bucket(4,n)"]).committed
    assert len(pyiceberg_table(table).specs()) == 1
    with pytest.raises(InputError, match="needs a plain column 'time'"):
        table.drop_column("time")


@pytest.mark.parametrize(
    "terms", ["hour(day)", "bucket(n)", "week(at)", "nope", ["day(at)", "hour(at)"], ["n", "n"]]
)
def test_a_term_that_does_not_apply_is_refused(make_table, terms):
    table = make_table(ROWS)
    with untouched(table), pytest.raises(InputError):
        table.set_layout(terms)


def test_files_follow_the_sort_order(make_table):
    table = make_table(ROWS, sort_by="n desc")
    table.append(ROWS)
    table.compact()
    [task] = pyiceberg_table(table).scan().plan_files()
    assert task.file.sort_order_id == pyiceberg_table(table).sort_order().order_id != 0
    assert pq.read_table(task.file.file_path)["n"].to_pylist() == [77, 77, 34, 34, -1, -1, None, None]


def test_a_column_cannot_take_a_partition_fields_name(make_table):
    table = make_table(ROWS, partition_by=["day(at)", "n"])
    table.rename_column("n", "m")
    for name in ("at_day", "n"):
        with untouched(table), pytest.raises(InputError, match="partition fields"):
            table.add_columns({name: pl.Int64})


def test_the_last_string_of_a_prefix_is_not_pruned(make_table):
    rows = pl.DataFrame({"text": ["a" + "\U0010ffff" * 3], "n": 1})
    table = make_table(rows, partition_by="truncate(1, text)", table_properties=NO_METRICS)
    assert_rows(table.scan().filter(text=rows["text"][0]), rows)


def test_a_large_manifest_is_read_as_columns_and_loses_nothing(tmp_path, monkeypatch):
    number = pl.col("n")
    rows = pl.DataFrame({"n": range(210)}).with_columns(
        price=(number % 7).cast(pl.Decimal(9, 2)),
        ratio=pl.when(number % 5 > 0).then(number / 4).when(number % 2 == 0).then(float("nan")),
        text=pl.when(number % 3 > 0).then(pl.format("é{}", number)),
    )
    table = create_table(tmp_path, rows.schema, "iceberg", partition_by=["n", "price", "text"])
    table.append(rows)

    def described():
        entries = open_table(tmp_path)._handle.head().data
        return entries, {each.path: (each.with_metrics(), each.partition, each.sequence) for each in entries}

    entries, by_columns = described()
    assert all(each.metrics_at for each in entries)
    sent = pickle.dumps(entries[7])
    assert len(sent) < 2000
    assert pickle.loads(sent).file == by_columns[entries[7].path][0]
    with monkeypatch.context() as patch:
        patch.setattr(avro_columns, "FEWEST_RECORDS", 1000)
        assert described()[1] == by_columns

    open_table(tmp_path).delete("n = 0")  # This writes the other entries anew.
    wanted = pl.col("ratio").is_between(50, 50.5)
    assert len(matching_slices(open_table(tmp_path)._handle.head(), wanted & (number > 190))) < 10
    assert sorted(open_table(tmp_path).scan().filter(wanted).collect()["n"]) == [201, 202]
    theirs = pyiceberg_table(table).scan("ratio >= 50 and ratio <= 50.5 and ratio is not nan")
    assert sorted(task.file.partition[0] for task in theirs.plan_files()) == [201, 202]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (["long", "null"], 3),
        ({"type": "map", "values": "long"}, {"a": 1}),
        (["null", {"type": "record", "name": "inner", "fields": [{"name": "a", "type": "long"}]}], None),
    ],
)
def test_avro_that_polars_may_misread_is_decoded_record_by_record(kind, value):
    schema = {"type": "record", "name": "outer", "fields": [{"name": "v", "type": kind}]}
    fastavro.writer(content := io.BytesIO(), schema, [{"v": value}] * 300)
    assert avro_columns.avro_columns(split_avro(content.getvalue()), lambda same: same) is None
