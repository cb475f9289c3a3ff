"""Format version 3 through Iceberg's own REST catalog, and the variants that Spark writes."""

import uuid

import dagster as dg
import polars as pl
import pytest

from dagster_lake import UnsupportedError, create_table, lake_view, open_table
from tests import services
from tests.catalogs.shop import rows
from tests.checks import assert_rows, tuples
from tests.interop.frames import fetched

pytestmark = [pytest.mark.part("interop"), pytest.mark.xdist_group("spark")]


@pytest.fixture(scope="module")
def rest(spark, tmp_path_factory):
    """Spark has it as the catalog `rest`."""
    with services.iceberg_rest(f"file://{tmp_path_factory.mktemp('warehouse')}") as uri:
        settings = {"": "org.apache.iceberg.spark.SparkCatalog", ".type": "rest", ".uri": uri}
        for key, value in {**settings, ".cache-enabled": "false"}.items():
            spark.conf.set(f"spark.sql.catalog.rest{key}", value)
        spark.sql("CREATE NAMESPACE rest.shop")
        yield {"type": "rest", "uri": uri}


def test_turns_on_version_3_with_files_elsewhere(spark, rest, row_updates, tmp_path):
    name = f"shop.t{uuid.uuid4().hex}"
    places = {"write.data.path": f"{tmp_path}/rows", "write.metadata.path": f"{tmp_path}/lists"}
    properties = {"format-version": "3", "write.object-storage.enabled": "true", **places}
    table = create_table(
        name,
        rows([1]).schema,
        primary_key="id",
        row_updates=row_updates,
        table_properties=properties,
        catalog=rest,
    )
    rule = {"sequence_by": "at", "delete_when": "is_gone"}
    table.append(rows(range(100)))
    table.merge(rows([1], 5, is_gone=True).vstack(rows([2], 2)), **rule)
    assert bool(list(tmp_path.rglob("*.puffin"))) == (row_updates == "merge_on_read")
    spark.sql(f"DELETE FROM rest.{name} WHERE id = 3")
    spark.sql(f"CALL rest.system.expire_snapshots(table => '{name}', older_than => TIMESTAMP '2100-01-01')")
    table.merge(rows([1, 4], 3), **rule)
    assert table.scan().select(pl.col("id").sum()).collect().item() == sum(range(100)) - 4
    assert_rows(fetched(spark.sql(f"SELECT * FROM rest.{name}")), table.scan())
    ids = fetched(spark.sql(f"SELECT id, _row_id FROM rest.{name} WHERE id IN (2, 4, 5)"))
    assert sorted(ids.rows()) == [(2, 2), (4, 4), (5, 5)]


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_table_with_variants_is_read_and_followed(spark, rest, pipeline, format, tmp_path):
    name = f"shop.t{uuid.uuid4().hex}"
    theirs = f"rest.{name}" if format == "iceberg" else f"delta.`{tmp_path}/t`"
    using = {"delta": "delta", "iceberg": "iceberg TBLPROPERTIES ('format-version' = '3')"}[format]
    spark.sql(f"CREATE TABLE {theirs} (id BIGINT, v VARIANT, many ARRAY<VARIANT>) USING {using}")
    spark.sql(f"INSERT INTO {theirs} VALUES (1, parse_json('7'), array(parse_json('true'))), (2, NULL, NULL)")
    table = open_table(name, catalog=rest) if format == "iceberg" else open_table(tmp_path / "t")

    @lake_view(incremental="require")
    def copy(source):
        return source

    source = dg.AssetSpec("source", metadata={"uri": table.uri})
    pipeline.run(copy, source, select=[copy])
    spark.sql(f"INSERT INTO {theirs} VALUES (3, parse_json('\"a\"'), array())")
    spark.sql(f"DELETE FROM {theirs} WHERE id = 2")
    assert pipeline.run(copy, source, select=[copy])["copy"]["refresh"] == "incremental"
    # By the variant encoding: an 8-bit integer, and a short string.
    for stored in (table.scan(), pipeline.lake.table("copy").scan()):
        assert tuples(stored.select("id", pl.col("v").struct.field("value"))) == [
            (1, b"\x0c\x07"),
            (3, b"\x05a"),
        ]
    assert table.scan().filter(pl.col("v").is_not_null(), pl.col("id") > 1).collect().height == 1
    with pytest.raises(UnsupportedError, match="the type variant in 'v'"):
        table.delete("id = 1")
