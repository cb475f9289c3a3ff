"""Trino reads our merges, views and mirrors by their names, and writes and cleans up between our ticks."""

import uuid

import dagster as dg
import pytest

from dagster_lake import build_mirror_asset, create_table
from tests import services
from tests.catalogs.shop import Shop, rows
from tests.checks import tuples
from tests.orchestration.harness import Pipeline

pytestmark = [pytest.mark.part("trino"), pytest.mark.xdist_group("trino")]

AT_ONCE = "retention_threshold => '0s'"


@pytest.fixture(scope="module")
def catalogs(tmp_path_factory):
    """Delta tables are in Glue, and Iceberg tables in Iceberg's own REST catalog."""
    with (
        services.moto() as glue,
        services.iceberg_rest(f"file://{tmp_path_factory.mktemp('warehouse')}") as rest,
    ):
        keys = {"access-key-id": services.KEY, "secret-access-key": services.SECRET, "region": "us-east-1"}
        yield {
            "delta": {"type": "glue", "glue.endpoint": glue, **{f"glue.{k}": v for k, v in keys.items()}},
            "iceberg": {"type": "rest", "uri": rest},
        }


@pytest.fixture(scope="module")
def sql(catalogs):
    glue = {
        "endpoint-url": catalogs["delta"]["glue.endpoint"],
        "region": "us-east-1",
        "aws-access-key": services.KEY,
        "aws-secret-key": services.SECRET,
    }
    in_glue = {"hive.metastore": "glue", **{f"hive.metastore.glue.{k}": v for k, v in glue.items()}}
    connectors = {
        "delta": {"connector.name": "delta_lake", **in_glue, "delta.vacuum.min-retention": "0s"},
        "iceberg": {
            "connector.name": "iceberg",
            "iceberg.catalog.type": "rest",
            "iceberg.rest-catalog.uri": catalogs["iceberg"]["uri"],
            "iceberg.expire_snapshots.min-retention": "0s",
            "iceberg.remove_orphan_files.min-retention": "0s",
        },
    }
    s3 = {"endpoint": glue["endpoint-url"], "path-style-access": "true", **glue}
    connectors["delta"] |= {f"hive.s3.{k}": v for k, v in s3.items() if k != "endpoint-url"}
    connectors["delta"]["delta.enable-non-concurrent-writes"] = "true"
    with services.trino(connectors) as connection:
        yield lambda statement: sorted(
            map(tuple, connection.cursor().execute(statement).fetchall()), key=repr
        )


@pytest.fixture(params=["delta", "iceberg"])
def format(request):
    return request.param


@pytest.fixture
def place(catalogs, format, tmp_path):
    """Trino writes Delta tables only in a bucket."""
    options = {
        "key": services.KEY,
        "secret": services.SECRET,
        "endpoint_url": catalogs["delta"]["glue.endpoint"],
    }
    return (f"s3://lake/{uuid.uuid4().hex}", options) if format == "delta" else (tmp_path, {})


@pytest.fixture
def shop(catalogs, format, row_updates, place, instance):
    root, options = place
    lake = Pipeline(
        root, format, instance, catalog=catalogs[format], storage_options=options, row_updates=row_updates
    )
    return Shop(lake, f"n{uuid.uuid4().hex}")


def test_trino_and_we_take_turns(sql, shop, format, row_updates):
    def agrees():
        for name in ("events", "orders", "totals"):
            assert sql(f"SELECT * FROM {format}.{shop.prefix}.{name}") == tuples(shop.table(name).scan())

    shop.tick(rows(range(100)))
    shop.tick(rows([1], 5, is_gone=True).vstack(rows([2], 2)))
    assert bool(shop.table("orders").snapshot().files()["dead_rows"].sum()) == (
        row_updates == "merge_on_read"
    )
    agrees()

    events = f"{format}.{shop.prefix}.events"
    insert = f"INSERT INTO {events} VALUES (3, 7, false), (4, 7, true)"
    if (format, row_updates) == ("delta", "merge_on_read"):
        with pytest.raises(Exception, match=r"Unsupported writer features: \[deletionVectors\]"):
            sql(insert)
        return
    sql(insert)
    sql(f"ALTER TABLE {events} EXECUTE optimize")
    assert shop.tick(None)[f"{shop.prefix}/totals"]["refresh"] == "incremental"
    agrees()

    for name in ("events", "orders", "totals"):
        table = f"{format}.{shop.prefix}.{name}"
        if format == "iceberg":
            sql(f"ANALYZE {table}")
            sql(f"ALTER TABLE {table} EXECUTE expire_snapshots({AT_ONCE})")
            sql(f"ALTER TABLE {table} EXECUTE remove_orphan_files({AT_ONCE})")
        else:
            sql(f"CALL delta.system.vacuum('{shop.prefix}', '{name}', '0s')")
    assert shop.tick(rows([1, 4, 5], 3))[f"{shop.prefix}/totals"]["refresh"] == "incremental"
    assert shop.totals() == [(1, sum(range(100)) - 15), (2, 2), (3, 5), (7, 3)]
    agrees()


def test_trino_reads_an_iceberg_mirror_and_fails_on_a_delta_one(
    sql, catalogs, format, row_updates, place, instance
):
    (root, options), schema = place, f"n{uuid.uuid4().hex}"
    other = {"delta": "iceberg", "iceberg": "delta"}[format]
    source = create_table(
        f"{root}/orders", rows([1]).schema, other, "id", row_updates=row_updates, storage_options=options
    )
    source.append(rows(range(100)))
    pipeline = Pipeline(root, None, instance, catalog=catalogs[format], storage_options=options)
    mirror = build_mirror_asset("orders", format, key=[schema, "mirror"])
    for change in (lambda: source.delete("id = 3"), lambda: source.merge(rows([4, 200], 2))):
        change()
        pipeline.run(mirror, dg.AssetSpec("orders"), select=[mirror])
        if format == "iceberg":
            assert sql(f"SELECT * FROM iceberg.{schema}.mirror") == tuples(source.scan())
        else:  # It takes no absolute paths.
            with pytest.raises(Exception, match="Failed to generate splits"):
                sql(f"SELECT * FROM delta.{schema}.mirror")
