import gzip
import io
import json
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from pathlib import Path

import fastavro
import polars as pl
import pytest

from dagster_lake import DamagedTableError, LakeError, open_table
from dagster_lake.storage import limits
from dagster_lake.storage.avro.files import split_avro
from dagster_lake.table.metadata.holds import place_hold
from tests.checks import files_of
from tests.safety.effort import IS_STRESS, PROCESSES, report
from tests.safety.fuzzing import fuzz

ROWS = pl.DataFrame({"id": range(300), "part": [0, 1] * 150, "v": "a"}).with_columns(point=pl.struct(x="id"))
NOW = {"older_than": timedelta(0), "force": True}


@pytest.mark.part("processes")
def test_damaged_metadata_ends_in_a_lake_error(make_table, format, tmp_path):
    properties = {"delta": {"delta.checkpointInterval": "2"}, "iceberg": {"format-version": "3"}}.get(format)
    table = make_table(ROWS, primary_key="id", partition_by="part", table_properties=properties)
    since = table.merge(ROWS[:2]).version
    table.expire(**NOW)
    place_hold(table._handle, "consumer", table._handle.head(), timedelta(1))
    table.merge(ROWS[2:6], sequence_by="part", delete_when="id = 3")
    table.delete("id = 7")
    paths = sorted(str(path) for path, size in files_of(table).items() if size and _is_parsed_by_us(path))
    rounds, info = 600 if IS_STRESS else 30, tmp_path / "note"
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        try:
            outcomes, faults = pool.submit(fuzz, table.uri, since, paths, rounds, info).result()
        except BrokenProcessPool:
            pytest.fail(f"The process crashed or hung at {info.read_text()}.")
    assert not faults, "\n".join(f"{case}\n{text}" for text, case in faults.items())
    assert outcomes["refused"] > rounds / 10
    report(f"fuzz {format}", files=len(paths), **outcomes)


def _is_parsed_by_us(path):
    is_spent = path.name.endswith(("inflight", "requested")) or path.name.startswith(
        ("v1.", "v2.", "v3.", ".hoodie_")
    )
    return not is_spent and (path.suffix != ".parquet" or "checkpoint" in path.name)


def test_a_small_file_cannot_unpack_to_a_huge_one():
    assert limits.unpacked(gzip.compress(bytes(2**20)), "gzip") == bytes(2**20)
    with pytest.raises(ValueError, match="unpacks to more than"):
        limits.unpacked(gzip.compress(bytes(2**26)), "gzip")


@pytest.mark.parametrize("kind", [{"type": "array", "items": "null"}, ["null", "r"]])
def test_an_avro_schema_that_could_be_decoded_for_ever_is_refused(kind):
    schema = {"type": "record", "name": "r", "fields": [{"name": "a", "type": kind}]}
    fastavro.writer(content := io.BytesIO(), schema, [{"a": [] if isinstance(kind, dict) else None}])
    with pytest.raises(ValueError, match=r"no bytes|holds itself"):
        split_avro(content.getvalue()).decoded()


@pytest.mark.parametrize("format", ["delta"])
def test_types_nested_without_end_are_refused(make_table, format):
    table, kind = make_table(ROWS), "long"
    for _ in range(500):
        kind = {"type": "array", "elementType": kind, "containsNull": True}
    schema = {"type": "struct", "fields": [{"name": "a", "type": kind, "nullable": True}]}
    action = table._handle.head().native.action | {"schemaString": json.dumps(schema)}
    Path(table.uri, f"_delta_log/{2:020}.json").write_text(json.dumps({"metaData": action}))
    with pytest.raises(DamagedTableError, match="nested more than"):
        open_table(table.uri)


def test_nothing_outside_the_folder_is_ever_changed(make_table, tmp_path):
    store, outside = make_table(ROWS)._handle.store, tmp_path / "table0-sibling"
    outside.write_text("mine")
    for path in (
        f"../{outside.name}",
        str(outside),
        f"file://{outside}",
        f"{store.uri}/a/../../{outside.name}",
        "",
    ):
        for change in (
            lambda each: store.delete([each]),
            store.delete_folder,
            lambda each: store.put(each, b""),
        ):
            with pytest.raises(DamagedTableError, match="outside its folder"):
                change(path)
    assert outside.read_text() == "mine"


@pytest.mark.parametrize(
    ("format", "function"),
    [
        ("delta", "delta.metadata.table.parse_schema"),
        ("iceberg", "iceberg.metadata.table.parse_schema"),
        ("iceberg", "iceberg.metadata.avro.split_avro"),
        ("hudi", "hudi.metadata.schemas.check_depth"),
        ("hudi", "hudi.format.HudiFormat.write_context"),
        ("delta", "delta.format.DeltaFormat.publish"),
    ],
)
def test_a_fault_of_ours_is_not_reported_as_damage(make_table, monkeypatch, function):
    table = make_table(ROWS)
    monkeypatch.setattr(f"dagster_lake.formats.{function}", lambda: None)
    with pytest.raises((LakeError, TypeError)) as raised:
        open_table(table.uri).delete("id = 1")
    assert not isinstance(raised.value, DamagedTableError)
    assert "backup" not in str(raised.value)
