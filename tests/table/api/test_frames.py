"""What pandas and Arrow can hold is kept as it is, or refused by the column's name."""

import io
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dagster_lake import Expect, SchemaError, UnsupportedError, create_table, lake_asset
from dagster_lake.table.frames.source import Rows
from tests.checks import assert_others_agree, assert_rows, tuples, untouched

NOON = datetime(2025, 1, 1, 12)
MONTHS = pd.period_range("2025-01", periods=2, freq="M")


def objects(*values):
    return pd.Series(values, dtype=object)


def nestings(values):
    """A column of two values, and the same inside each kind of container."""
    return {
        "x": values,
        "x.a": pa.StructArray.from_arrays([values], ["a"]),
        "x.element": pa.ListArray.from_arrays([0, 1, 2], values),
        "x.value": pa.MapArray.from_arrays([0, 1, 2], ["a", "b"], values),
    }


def test_arrow_encodings_and_plain_extensions_keep_their_values(make_table):
    extended = pa.ExtensionArray.from_storage
    kinds = {
        "flag": (extended(pa.bool8(), pa.array([2, 0], pa.int8())), [True, False]),
        "json": (pa.array(["{}", None], pa.json_()), ["{}", None]),
        "uuid": (pa.array([b"a" * 16, None], pa.uuid()), [b"a" * 16, None]),
        "vector": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2)), [[1.0, 0.0], [0.0, 1.0]]),
        "runs": (pc.run_end_encode(pa.array(["a", "a", "b", "b"])).slice(1, 2), ["a", "b"]),
        "view": (pa.ListViewArray.from_arrays([1, 0], [2, 2], [1, 2, 3]), [[2, 3], [1, 2]]),
        "hundreds": (pa.array([100, None], pa.decimal128(3, -2)), pa.array([100, None], pa.decimal128(5))),
    }
    given, wanted = {}, {}
    for name, (values, plain) in kinds.items():
        for path, column in nestings(values).items():
            given[label := name + path.replace(".", "_")] = column
            wanted[label] = nestings(pa.array(plain))[path]
    table = make_table(pa.table(given))
    stored = table.to_arrow()
    for name, values in wanted.items():
        assert stored[name].to_pylist() == values.to_pylist(), name
    assert_others_agree(table)
    through_polars = pl.DataFrame(pa.table(given).select(["flagx", "flagx_a", "jsonx", "vectorx"]))
    assert_rows(make_table(through_polars).scan(), pa.table(wanted).select(through_polars.columns))


@pytest.mark.parametrize(
    "values",
    [
        pa.array(MONTHS),
        pa.array(pd.Series(pd.cut([1, 2], 2))),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2))),
        pa.ExtensionArray.from_storage(pa.opaque(pa.binary(), "bit", "DuckDB"), pa.array([b"a", b"b"])),
        pa.array([(1, 2, 3)] * 2, pa.month_day_nano_interval()),
        pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array([1, 2])]),
        pa.array([1, 2], pa.decimal256(50)),
        pa.array([{}, {}], pa.struct([])),
    ],
    ids=lambda values: str(values.type)[:30],
)
def test_a_type_without_a_faithful_form_is_refused_at_any_depth(make_table, values):
    table = make_table(pl.DataFrame(schema={"id": pl.Int64}))
    for path, column in nestings(values).items():
        rows = pa.table({"id": [1, 2], "x": column})
        with pytest.raises((SchemaError, UnsupportedError), match=f"column '{path}' "):
            make_table(rows)
        with untouched(table), pytest.raises((SchemaError, UnsupportedError), match=f"column '{path}' "):
            table.merge(rows, on="id", schema_mode="merge")


def test_an_extension_type_is_known_by_its_metadata_and_through_polars(make_table):
    field = pa.field("x", pa.int64(), metadata={"ARROW:extension:name": "acme.money"})
    for rows in (pa.table([[1]], schema=pa.schema([field])), pa.table({"x": pa.array(MONTHS)})):
        for frame in (rows, pl.DataFrame(rows)):
            with pytest.raises(SchemaError, match="'x' has the extension type"):
                make_table(frame)
            with pytest.raises(SchemaError, match="'x' has the extension type"):
                Rows.of(frame)


@pytest.mark.parametrize(
    "values",
    [
        MONTHS,
        pd.interval_range(0, 2),
        [1j, 2j],
        objects(*MONTHS),
        objects(2**70, 1),
        objects(1, "a"),
        objects("a", b"b"),
        objects(1.5, True),
        objects(NOON.date(), NOON),
        objects(NOON, 5),
        objects(NOON, NOON.replace(tzinfo=UTC)),
        objects(time(1, tzinfo=UTC), None),
        objects(pd.Timestamp(1), None),
        objects([{"a": NOON.date()}], [None, {"a": NOON}]),
        pd.Categorical([1.5, True]),
    ],
)
def test_pandas_values_that_would_change_are_refused(values):
    with pytest.raises(SchemaError, match=r"column 'x[.']"):
        Rows.of(pd.DataFrame({"x": values}))


def test_pandas_types_keep_their_values(make_table):
    zoned = NOON.replace(tzinfo=UTC)
    kinds = {
        "sparse": (pd.arrays.SparseArray([1.5, np.nan]), 1.5),
        "category": (pd.Categorical(["a", None]), "a"),
        "nullable": (pd.array([2**60 + 1, None], "Int64"), 2**60 + 1),
        "backed": (pd.array([np.inf, None], "float64[pyarrow]"), np.inf),
        "zoned": (pd.DatetimeIndex([zoned, None]).tz_convert("Asia/Tokyo"), zoned),
        "decimal": (objects(Decimal("1.5"), np.nan), Decimal("1.5")),
        "day": (objects(date(2025, 1, 1), pd.NaT), date(2025, 1, 1)),
        "vector": (objects(np.ones(2), None), [1.0, 1.0]),
        "record": (objects({"a": [1, 2.5]}, np.nan), {"a": [1.0, 2.5]}),
    }
    wanted = pl.DataFrame({name: [value, None] for name, (_, value) in kinds.items()})
    table = make_table(wanted.clear())
    table.append(pd.DataFrame({name: values for name, (values, _) in kinds.items()}))
    assert_rows(table.scan(), wanted)
    assert_others_agree(table)


def test_only_named_index_levels_become_columns():
    frame = pd.DataFrame({"k": [1, 2], "g": ["a", "b"]})
    for shaped, names in (
        (frame.set_index("k", drop=False), ["k", "g"]),
        (frame.set_index(["g", "g"]), ["k", "g"]),
        (frame.set_index("g", append=True), ["k", "g"]),
        (frame.set_axis([0, 1], axis=1).set_index(0), ["1", "0"]),
        (frame.groupby("g").agg({"k": ["sum"]}), ["('k', 'sum')", "g"]),
    ):
        [batch] = Rows.of(shaped).batches
        assert batch.column_names == names
        assert sorted(batch.to_pydict().values(), key=str) == [["a", "b"], [1, 2]]
    with pytest.raises(SchemaError, match=r"index 'g'.* other values"):
        Rows.of(frame.groupby("g").agg({"g": "count"}))
    with pytest.raises(SchemaError, match="index with no name"):
        Rows.of(frame.set_index(["k", "g"]).rename_axis(["k", None]))


TYPED = pl.DataFrame({"id": [1], "text": "a", "at": NOON.replace(tzinfo=UTC), "tags": [["a"]], "ok": True})


def test_pandas_columns_with_no_value_fit_any_type(make_table):
    table, names = make_table(TYPED, primary_key="id"), TYPED.columns
    schema = table.schema
    for empty in (
        pd.read_csv(io.StringIO(",".join(names))),
        pd.DataFrame(columns=names),
        pd.DataFrame({name: [] for name in names}),
        pd.DataFrame(columns=names, dtype="int64"),
    ):
        assert not table.append(empty).committed
        assert not table.merge(empty, sequence_by="at").committed
    missing = pd.DataFrame({"id": [2], "text": np.nan, "at": pd.NaT, "tags": np.nan, "ok": np.nan})
    table.append(missing, schema_mode="merge")
    table.merge(missing.assign(id=3, op=np.nan), delete_when="op LIKE 'D%'")
    assert tuples(table.scan(), "id", "text", "at")[1:] == [(2, None, None), (3, None, None)]
    table.overwrite(missing)
    assert table.schema == schema
    assert_others_agree(table)


def test_a_history_takes_pandas_columns_with_no_value(make_table):
    spans = dict.fromkeys(("valid_from", "valid_to"), pl.Int64)
    table = make_table(pl.DataFrame(schema={"id": pl.Int64, "text": pl.String, **spans}))
    for rows in ({"text": "a", "at": 1}, {"text": np.nan, "at": 2}):
        table.merge_history(pd.DataFrame({"id": [1], **rows}), on="id", sequence_by="at")
    empty = pd.DataFrame({"id": [], "text": [], "at": []})
    assert not table.merge_history(empty, on="id", sequence_by="at").committed
    assert tuples(table.scan()) == [(1, "a", 1, 2), (1, None, 2, None)]


@pytest.mark.on_disk
def test_expectations_judge_pandas_columns_with_no_value(pipeline):
    frames = [
        pd.DataFrame({"id": [1], "note": "a", "rate": np.nan}),
        pd.DataFrame({"id": [2, -3], "note": np.nan, "rate": np.nan}),
    ]
    rules = [
        Expect("short", "note IS NULL OR length(note) < 5", on_violation="fail"),
        Expect("whole", (pl.col("rate").round() > 0) | (pl.col("id") > 0), on_violation="quarantine"),
    ]
    notes = lake_asset(name="notes", mode="append", expect=rules)(lambda: frames.pop(0))
    pipeline.run(notes)
    pipeline.run(notes)
    assert pipeline.rows("notes") == [(1, "a", None), (2, None, None)]
    assert pipeline.lake.table("notes").schema.field("rate").type == pa.float64()


def test_nan_outside_pandas_is_a_value(make_table):
    with pytest.raises(SchemaError, match="'x' is string in the table and float64"):
        make_table(pl.DataFrame({"x": ["a"]})).append(pa.table({"x": [np.nan]}))


@pytest.mark.parametrize("format", ["hudi"])
@pytest.mark.parametrize("name", ["_hoodie_commit_time", "_hoodie_operation"])
def test_hudis_own_names_are_refused(make_table, folder, format, name):
    rows = pl.DataFrame({"id": [1], name: "a"})
    with pytest.raises(SchemaError, match=name):
        create_table(f"{folder}/new", rows.schema, format)
    with pytest.raises(SchemaError, match=name):
        make_table(rows.select("id")).append(rows, schema_mode="merge")


def test_pandas_integers_with_a_missing_value_fit_an_integer_column(make_table):
    table = make_table(pl.DataFrame({"id": [0], "n": pl.Series([7], dtype=pl.Int32)}), primary_key="id")
    table.append(pd.DataFrame({"id": [1, 2], "n": [1, None]}))
    table.merge(pd.DataFrame({"id": [0, 3], "n": [None, 3]}), schema_mode="merge")
    assert tuples(table.scan()) == [(0, None), (1, 1), (2, None), (3, 3)]
    assert table.scan().collect_schema()["n"] == pl.Int32
    for value in (1.5, 2**40, 2**53 + 1):
        with pytest.raises(SchemaError, match="column 'n'"):
            table.append(pd.DataFrame({"id": [4, 5], "n": [value, None]}))
    table.append(
        pd.DataFrame({"id": [4, 5], "n": 1, "new": [1, None]}).astype({"n": "int32"}), schema_mode="merge"
    )
    assert table.scan().collect_schema()["new"] == pl.Float64
