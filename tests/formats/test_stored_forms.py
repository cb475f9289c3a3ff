"""Columns of types that Polars lacks are given as they are stored. DuckDB writes the files."""

import json
import struct
from pathlib import Path

import dagster as dg
import duckdb
import polars as pl
import pytest

from dagster_lake import UnsupportedError, build_mirror_asset, convert_table, open_table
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
