"""Columns of types that Polars lacks are given as they are stored. DuckDB writes the files."""

import json
import struct
from datetime import timedelta
from pathlib import Path

import dagster as dg
import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest

from dagster_lake import UnsupportedError, build_mirror_asset, convert_table, create_table, open_table
from dagster_lake.storage import plain_reader
from tests.checks import tuples, untouched

each_format = pytest.mark.parametrize("format", ["delta", "iceberg"])


@pytest.fixture(autouse=True)
def _tiny_files_are_read_as_large_ones(monkeypatch):
    monkeypatch.setattr(plain_reader, "FEWEST_ROWS", 0)


def declared_as(folder, format, declared, value):
    """A table whose column `c` has that type, and in each row that SQL value."""
    (folder := Path(folder, "lake", "t")).mkdir(parents=True)
    for query in ("'a'::BLOB", value):  # The first only lets the folder be converted.
        duckdb.sql(
            f"COPY (SELECT range AS id, {query} AS c FROM range(2)) TO '{folder}/new'  (FORMAT parquet)"
        )
        content = (folder / "new").read_bytes()
        (folder / "new").unlink()
        if not (file := folder / "a.parquet").exists():
            file.write_bytes(content)
            convert_table(folder, format)
    size = file.stat().st_size
    for log in [*folder.glob("_delta_log/*.json"), *folder.glob("metadata/*.json")]:
        text = (
            log.read_text()
            .replace('"binary"', json.dumps(declared))
            .replace('\\"binary\\"', f'\\"{declared}\\"')
        )
        log.write_text(text.replace(f'"size":{size}', f'"size":{len(content)}'))
    file.write_bytes(content)
    return open_table(folder)


@each_format
@pytest.mark.parametrize("declared", ["geometry(OGC:CRS84)", "geography(OGC:CRS84, spherical)"])
def test_a_geospatial_column_is_well_known_binary(tmp_path, format, declared, pipeline):
    table = declared_as(tmp_path, format, declared, "format('POINT({} 2)', range)::GEOMETRY")
    point = struct.pack("<BIdd", 1, 1, 1, 2)
    assert tuples(table.scan().filter(pl.col("c") == point)) == [(1, point)]
    for write in (lambda: table.delete("id = 1"), table.compact):
        with untouched(table), pytest.raises(UnsupportedError, match=r"the type geo.* in 'c'"):
            write()
    mirror = build_mirror_asset("t", {"delta": "iceberg", "iceberg": "delta"}[format])
    with pytest.raises(UnsupportedError, match=r"the type geo.* in 'c'"):
        pipeline.run(mirror, dg.AssetSpec("t"), select=[mirror])


@each_format
def test_a_shredded_variant_is_never_given_in_part(tmp_path, format):
    table = declared_as(tmp_path, format, "variant", "{'n': range}::VARIANT")
    assert tuples(table.scan().select("id")) == [(0,), (1,)]
    with pytest.raises(UnsupportedError, match="'c' shredded"):
        table.scan().collect()


@pytest.mark.parametrize("nulls_of_id", [0, {"unknown": "form"}])
def test_a_checkpoint_keeps_the_statistics_of_a_table_with_variants(tmp_path, nulls_of_id):
    seven = pl.struct(metadata=pl.lit(b"\x01\0\0"), value=pl.lit(b"\x0c\x07"))
    rows = pl.DataFrame({"id": [1, 2]}).with_columns(c=seven, nested=pl.struct(c=seven))
    properties = {"delta.checkpoint.writeStatsAsJson": "false"}
    create_table(made := tmp_path / "made", rows.schema, table_properties=properties).append(rows)
    for log in made.glob("_delta_log/*.json"):
        actions = [json.loads(line) for line in log.read_text().splitlines()]
        for action in actions:
            if metadata := action.get("metaData"):
                _, top, nested = (schema := json.loads(metadata["schemaString"]))["fields"]
                top["type"] = nested["type"]["fields"][0]["type"] = "variant"
                metadata["schemaString"] = json.dumps(schema)
            if add := action.get("add"):
                nulls = {"id": nulls_of_id, "c": 0, "nested": {"c": 0}}
                bounds = {"minValues": {"id": 1, "c": "encoded"}, "maxValues": {"id": 2, "c": "encoded"}}
                add["stats"] = stats = json.dumps({"numRecords": 2, **bounds, "nullCount": nulls})
        log.write_text("\n".join(map(json.dumps, actions)))
    folder = made.rename(tmp_path / "table")  # The process remembers the log under its former path.

    open_table(folder).expire(timedelta(0), force=True)
    [checkpoint] = folder.glob("_delta_log/*.parquet")
    [add] = pq.read_table(checkpoint)["add"].drop_null().to_pylist()
    if nulls_of_id:
        assert add["stats"] == stats
    else:
        parsed = add["stats_parsed"]
        assert (parsed["numRecords"], parsed["maxValues"], parsed["nullCount"]) == (2, {"id": 2}, {"id": 0})
        assert "stats" not in add
    is_seven = pl.col("c").struct["value"].is_not_null() & pl.col("c").is_not_null()
    assert tuples(open_table(folder).scan().filter(is_seven, id=2), "id") == [(2,)]
