"""No value changes silently, and statistics may be wide but never wrong."""

import operator
from datetime import datetime
from zoneinfo import ZoneInfo

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dagster_lake import ConstraintError, SchemaError, UnsupportedError, create_table, open_table
from tests.checks import assert_others_agree, assert_rows, data_files, tuples, untouched
from tests.parts import IS_THOROUGH
from tests.table.samples import EDGES, EVERY_TYPE, INF, NAN, ODD_TEXTS


def test_every_type_survives_every_operation(make_table, row_updates):
    rows = EVERY_TYPE.with_row_index("id").cast({"id": pl.Int64})
    table = make_table(rows, primary_key="id", row_updates=row_updates)
    since = table.version
    table.merge(rows.head(3))
    table.update({"int8": pl.col("int8")}, "id > 4")
    assert table.changes(since).is_empty
    assert not table.merge(rows, skip_unchanged=True).committed
    assert_others_agree(table)
    table.compact()
    assert_rows(table.scan(), rows)
    assert table.to_arrow().schema == table.schema
    assert_rows(table.to_arrow(), rows)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (pl.Series([200], dtype=pl.UInt8), [pa.int16(), pa.int32()]),
        (pl.Series([2**32 - 1], dtype=pl.UInt32), pa.int64()),
        (pl.Series([2**64 - 1], dtype=pl.UInt64), pa.decimal128(20, 0)),
        (pl.Series([2**100], dtype=pl.Int128), pa.decimal128(38, 0)),
        (pl.Series(["a"], dtype=pl.Categorical), pa.string()),
        (pl.Series([["a"]], dtype=pl.List(pl.Enum(["b", "a"]))), pa.list_(pa.string())),
        (pl.Series([[1, 65535]], dtype=pl.Array(pl.UInt16, 2)), pa.list_(pa.int32())),
        (pl.Series([datetime(2024, 6, 1, tzinfo=ZoneInfo("Asia/Tokyo"))]), pa.timestamp("us", "UTC")),
        (pl.Series([datetime(2024, 6, 1)], dtype=pl.Datetime("ns")), pa.timestamp("us")),
    ],
)
def test_types_that_tables_lack_are_widened(make_table, given, stored):
    stored = stored if isinstance(stored, list) else [stored]
    table = make_table(given.to_frame("x"))
    table.merge(given.to_frame("x").lazy(), on="x")
    assert table.schema.types[0] in stored
    assert table.scan().collect()["x"].to_list() == given.to_list()
    assert_others_agree(table)


def test_lost_precision_is_an_error(make_table):
    table = make_table(pl.DataFrame(schema={"at": pl.Datetime("ns", "UTC")}))
    nanoseconds = pl.DataFrame({"at": [1001, 1002]}).cast(pl.Datetime("ns", "UTC"))
    for write in (table.append, lambda rows: table.merge(rows, on="at")):
        with untouched(table), pytest.raises(SchemaError, match=r"'at'.*cast_time_unit\('us'\)"):
            write(nanoseconds)
    with pytest.raises(
        SchemaError, match=r"'at' is timestamp\[us, tz=UTC\] in the table and timestamp\[us\]"
    ):
        table.append(pl.DataFrame({"at": [datetime(2024, 1, 1)]}))


def test_an_all_null_column_takes_the_tables_type_or_is_refused(make_table):
    table = make_table(pl.DataFrame({"id": [1], "x": [[1.5]]}))
    table.append(pl.DataFrame({"id": [2], "x": None}))
    table.append(pl.DataFrame({"id": [3], "x": [[]]}))
    assert tuples(table.scan()) == [(1, [1.5]), (2, None), (3, [])]
    with pytest.raises(SchemaError, match="'x' is all null"):
        make_table(pl.DataFrame({"id": [1], "x": None}))
    with pytest.raises(SchemaError, match="'y' is all null"):
        table.append(pl.DataFrame({"id": [1], "y": None}), schema_mode="merge")


def test_a_type_that_no_format_has_is_refused_by_column(make_table):
    with pytest.raises(UnsupportedError, match="'took' is duration"):
        make_table(pl.DataFrame(schema={"took": pl.Duration}))


@pytest.mark.parametrize("odd", [NAN, INF, -INF])
def test_nan_and_infinity_survive_deletes_and_are_found(make_table, row_updates, odd):
    table = make_table(pl.DataFrame({"x": [1.0, odd]}), row_updates=row_updates)
    assert table.scan().filter(~pl.col("x").is_finite()).collect().height == 1
    assert table.scan().filter(pl.col("x") != 1.0).collect().height == 1
    table.delete("x = 1.0")
    assert_rows(table.scan().filter(pl.col("x") == odd), pl.DataFrame({"x": [odd]}))
    assert_others_agree(table)


@pytest.mark.parametrize("name", ["Y", "my col", "a.b", "*", "^x.*$", "schema", "_hidden", 'q"`'])
def test_names_are_kept_as_written_or_refused(make_table, format, name, folder):
    rows = pl.DataFrame({name: [1, 2], "a": [{"c": 5, name: 6}] * 2, "xx": 0})
    if format == "hudi" and not name.isidentifier():
        with pytest.raises(SchemaError, match="Hudi cannot have the column"):
            make_table(rows)
        assert not list(folder.glob("*"))
        return
    named = pl.selectors.by_name(name).as_expr()
    for options in ({"primary_key": name}, {"partition_by": name}):
        table = make_table(rows, **options)
        since = table.version
        table.merge(rows, on=name, sequence_by="xx")
        table.delete(named == 1)
        assert_rows(table.scan(), rows.tail(1))
        assert_rows(table.changes(since).deletes, rows.head(1))
        assert_others_agree(table)


def test_names_that_differ_only_by_case_are_refused(make_table):
    with pytest.raises(SchemaError, match="'a', 'A'"):
        make_table(pl.DataFrame({"a": [1], "A": [2]}))
    with pytest.raises(SchemaError, match="'a', 'A'"):
        make_table(pl.DataFrame({"a": [1]})).append(pl.DataFrame({"A": [2]}), schema_mode="merge")


def test_odd_partition_values_read_back_and_stay_inside(make_table, format):
    # Hudi has only the folder's name for a partition's value.
    name, refused = ("part", ["__HIVE_DEFAULT_PARTITION__", "x" * 300]) if format == "hudi" else ("da#a", [])
    rows = pl.DataFrame({name: [*(text for text in ODD_TEXTS if text not in refused), None], "v": 0})
    table = make_table(rows, partition_by=name)
    assert len({path.parent.parent for path in data_files(table)}) == 1
    assert len(data_files(table)) == rows.height
    for value in ("a%2Fb", "a/b", "__HIVE_DEFAULT_PARTITION__", "x" * 300):
        new = pl.DataFrame({name: [value], "v": 1})
        if value in refused:
            with untouched(table), pytest.raises(ConstraintError, match="partition column 'part'"):
                table.append(new)
            continue
        assert table.overwrite(new, pl.col(name) == value).rows_deleted == 1
        rows = rows.with_columns(v=pl.when(pl.col(name) == value).then(1).otherwise("v"))
        assert_rows(open_table(table.uri).scan(), rows)
    assert_others_agree(table)


def test_an_empty_partition_value_is_kept_apart_from_null_or_refused(make_table):
    rows = pl.DataFrame({"part": ["", None], "v": 0})
    table = make_table(rows.clear(), partition_by="part")
    if table.format != "iceberg":
        with untouched(table), pytest.raises(ConstraintError, match=r"'part'.* empty"):
            table.append(rows)
    else:
        table.append(rows)
        assert_rows(table.scan().filter(part=""), rows.head(1))
        assert_others_agree(table)


@pytest.mark.parametrize("name", EDGES)
def test_every_type_can_be_a_partition_column(make_table, format, name):
    kind, values = EDGES[name]
    values = [value for value in values if value not in ("", b"", b"\xff\x00")]
    rows = pl.Series("part", [*values, None], dtype=kind).to_frame().with_row_index("id")
    if format == "hudi" and not (kind.is_integer() or kind in (pl.Boolean, pl.String, pl.Date)):
        with pytest.raises(UnsupportedError, match=r"'part' is .* in a partition column"):
            make_table(rows, partition_by="part")
        return
    table = open_table(make_table(rows, partition_by="part").uri)
    assert_rows(table.scan(), rows)
    for index in range(len(values)):
        assert tuples(table.scan().filter(pl.col("part") == pl.lit(values[index], kind)), "id") == [(index,)]


def test_not_null_is_enforced_at_any_depth(folder, format):
    point = pa.struct([pa.field("x", pa.int64(), nullable=False)])
    schema = pa.schema([pa.field("id", pa.int64(), nullable=False), ("point", point)])
    table = create_table(str(folder), schema, format=format, primary_key="id")
    table.append(pl.DataFrame({"id": [1, 2, 3], "point": [{"x": 1}, None, None]}))
    for rows, name in (
        ({"id": [None], "point": None}, "id"),
        ({"id": [4], "point": [{"x": None}]}, "point.x"),
    ):
        with untouched(table), pytest.raises(ConstraintError, match=f"'{name}' is NOT NULL"):
            table.merge(pl.DataFrame(rows))
    assert table.to_arrow().schema == schema


def test_a_merge_on_two_columns_matches_30000_rows(make_table):
    rows = pl.DataFrame({"a": range(30_000)}).with_columns(b=pl.format("k{}", pl.col("a") % 7), v=0)
    table = make_table(rows, primary_key=["a", "b"])
    assert table.merge(rows.with_columns(v=1)).rows_updated == 30_000


@st.composite
def conditions(draw, depth=2):
    if depth and draw(st.booleans()):
        left, right = draw(conditions(depth - 1)), draw(conditions(depth - 1))
        return draw(st.sampled_from([left & right, left | right, ~left, ~(left & right), ~(left | right)]))
    name = draw(st.sampled_from(list(EDGES)))
    kind, values = EDGES[name]
    column = draw(st.sampled_from([pl.col(name), pl.col("nested").struct.field(name)]))
    one, other = (draw(st.sampled_from([*values, None])) for _ in range(2))
    compare = draw(
        st.sampled_from([operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
    )
    choices = [
        compare(column, pl.lit(one, kind)),
        compare(pl.lit(one, kind), column),
        column.is_in(pl.Series([one, other], dtype=kind).implode(), nulls_equal=draw(st.booleans())),
        column.is_between(
            pl.lit(one, kind), pl.lit(other, kind), draw(st.sampled_from(["both", "left", "none"]))
        ),
        column.is_null(),
        column.is_not_null(),
        column.eq_missing(pl.lit(one, kind)),
    ]
    if kind == pl.String:
        choices.append(column.str.starts_with((one or "")[:33]))
    if kind.is_numeric() and not kind.is_decimal():
        choices += [compare(column, 0.1), compare(column, 2**53), compare(column.cast(pl.Float32), 0)]
    return draw(st.sampled_from(choices))


@pytest.mark.parametrize("partition_by", [[], ["float64", "local"]])
def test_a_filtered_scan_equals_a_scan_filtered_afterwards(make_table, format, partition_by):
    partition_by = ["date", "boolean"] if partition_by and format == "hudi" else partition_by
    flat = EVERY_TYPE.select(list(EDGES))
    rows = flat.with_columns(nested=pl.struct(pl.all()))
    table = make_table(rows.clear(), partition_by=partition_by, row_updates="merge_on_read")
    for part in [*rows.iter_slices(1), *rows.iter_slices(2), rows.gather([0, 6])]:
        table.append(part)
    snapshot = open_table(table.uri).snapshot()
    everything = snapshot.scan().collect()

    @settings(max_examples=200 if IS_THOROUGH else 30)
    @given(conditions())
    def check(condition):
        assert (
            snapshot.scan().filter(condition).select(pl.len()).collect().item()
            == everything.filter(condition).height
        )

    check()


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_partition_keeps_the_sign_of_zero(make_table):
    rows = pl.DataFrame({"part": [0.0, -0.0], "v": 1})
    assert_rows(make_table(rows, partition_by="part").scan(), rows)
