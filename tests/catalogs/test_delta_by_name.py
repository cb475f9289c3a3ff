"""Delta tables in Glue, on moto, and in a stand-in for Unity Catalog, each through its official client."""

import json
import uuid

import polars as pl
import pytest
from deltalake import write_deltalake

from dagster_lake import (
    InputError,
    StorageError,
    TableExistsError,
    TableNotFoundError,
    UnsupportedError,
    create_table,
    open_table,
)
from tests import services
from tests.catalogs.shop import Shop, rows
from tests.checks import assert_rows, deltalake_rows
from tests.orchestration.harness import Pipeline

pytestmark = [pytest.mark.part("catalogs"), pytest.mark.xdist_group("catalogs")]


@pytest.fixture
def glue(moto):
    keys = {"access-key-id": services.KEY, "secret-access-key": services.SECRET, "region": "us-east-1"}
    return {"type": "glue", "glue.endpoint": moto, **{f"glue.{name}": each for name, each in keys.items()}}


@pytest.fixture(params=["glue", "unity"])
def catalog(request):
    return (
        request.getfixturevalue("glue")
        if request.param == "glue"
        else request.getfixturevalue("unity").settings
    )


@pytest.fixture
def schema():
    return f"n{uuid.uuid4().hex}"


def test_a_pipeline_registers_its_tables_and_others_find_them_by_name(catalog, bucket, schema, instance):
    shop = Shop(
        Pipeline("s3://lake", "delta", instance, catalog=catalog, storage_options=bucket.options), schema
    )
    shop.tick(rows([1, 2, -1]))
    told = shop.tick(rows([1], 5, is_gone=True))[f"{schema}/totals"]
    assert (told["refresh"], told["table_name"].removeprefix("main.")) == ("incremental", f"{schema}.totals")
    elsewhere = Pipeline(None, None, instance, catalog=catalog, storage_options=bucket.options)
    assert elsewhere.rows(f"{schema}/totals") == [(1, 2)]
    table = open_table(f"{schema}.orders_quarantine", bucket.options, catalog=catalog)
    assert (table.format, table.uri) == ("delta", f"s3://lake/{schema}/orders_quarantine")


def test_a_name_and_a_folder_are_each_taken_once(catalog, schema, tmp_path):
    def create(name, place):
        return create_table(f"{schema}.{name}", rows([1]).schema, "delta", catalog=catalog, location=place)

    with pytest.raises(TableNotFoundError):
        open_table(f"{schema}.t", catalog=catalog)
    with pytest.raises(TableNotFoundError, match="`location`"):
        create("t", None)
    create("t", str(tmp_path / "t")).append(rows([1]))
    for name, place in [("t", tmp_path / "other"), ("other", tmp_path / "t")]:
        with pytest.raises(TableExistsError):
            create(name, str(place))
    assert_rows(deltalake_rows(open_table(tmp_path / "t")), rows([1]))
    with pytest.raises(InputError, match="not hudi"):
        create_table(f"{schema}.h", rows([1]).schema, "hudi", catalog=catalog)


def test_unity_vends_and_renews_the_only_credentials(unity, bucket):
    bucket.takes_own_keys, place = False, {"endpoint_url": bucket.options["endpoint_url"]}
    frame = rows([1]).with_columns(
        to=pl.struct(**{"a b": pl.concat_list("id")}), price=pl.lit(1, pl.Decimal(9, 2))
    )
    location = f"s3://lake/{uuid.uuid4().hex}"
    create_table(
        "a.b.c",
        frame.schema,
        partition_by="at",
        catalog=unity.settings,
        location=location,
        storage_options=place,
    )
    bucket.tokens.clear()
    (table := open_table("a.b.c", place, catalog=unity.settings)).append(frame)
    assert_rows(table.scan(), frame)
    columns = unity.tables["a.b.c"]["columns"]
    assert [(each["type_name"], each["type_text"], each.get("partition_index")) for each in columns] == [
        ("LONG", "bigint", None),
        ("LONG", "bigint", 0),
        ("BOOLEAN", "boolean", None),
        ("STRUCT", "struct<`a b`:array<bigint>>", None),
        ("DECIMAL", "decimal(9,2)", None),
    ]
    with pytest.raises(StorageError, match="refused to load it") as raised:
        open_table("a.b.c", catalog=unity.settings | {"token": "wrong-token"})
    assert "wrong-token" not in str(raised.value)


def test_a_failure_to_register_commits_no_row_and_is_made_up_for(unity, tmp_path, instance):
    shop, unity.may_create = Shop(Pipeline(tmp_path, None, instance, catalog=unity.settings)), False
    with pytest.raises(StorageError, match="refused to create"):
        shop.tick(rows([1]), count=1)
    unity.may_create = True
    shop.tick(rows([1]), count=1)
    assert_rows(open_table("main.shop.events", catalog=unity.settings).scan(), rows([1]))


def test_what_unity_manages_is_never_written(unity, tmp_path):
    write_deltalake(tmp_path, rows([1]).to_arrow())
    found = {"table_id": "1", "storage_location": f"file://{tmp_path}", "data_source_format": "DELTA"}
    unity.tables |= {
        "main.a.t": found | {"table_type": "MANAGED"},
        "main.a.v": {"table_id": "2", "table_type": "VIEW"},
    }
    assert_rows((table := open_table("a.t", catalog=unity.settings)).scan(), rows([1]))
    with pytest.raises(UnsupportedError, match="managed by its catalog"):
        table.append(rows([2]))
    with pytest.raises(UnsupportedError, match="has it as view"):
        open_table("a.v", catalog=unity.settings)
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("catalogManaged",))
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    (tmp_path / "_delta_log" / f"{1:020}.json").write_text(json.dumps(protocol))
    with pytest.raises(UnsupportedError, match="catalogManaged"):
        open_table("a.t", catalog=unity.settings)


def test_glue_has_sparks_tables_behind_a_placeholder_and_lake_formation(
    glue, moto, bucket, schema, monkeypatch
):
    from botocore.client import BaseClient  # `make test` collects this module without it.

    create_table(uri := f"s3://lake/{schema}", rows([1]).schema, storage_options=bucket.options).append(
        rows([1])
    )
    client = services.aws_client("glue", moto)
    client.create_database(DatabaseInput={"Name": schema})
    storage = {"Location": "s3://lake/t-__PLACEHOLDER__", "SerdeInfo": {"Parameters": {"path": uri}}}
    told = {"Name": "t", "Parameters": {"spark.sql.sources.provider": "DELTA"}, "StorageDescriptor": storage}
    client.create_table(DatabaseName=schema, TableInput=told)
    client.create_table(
        DatabaseName=schema, TableInput={"Name": "csv", "Parameters": {"classification": "csv"}}
    )
    real, asked = BaseClient._make_api_call, []

    def call(client, operation, arguments):
        """Moto has no such credentials."""
        if operation == "GetTemporaryGlueTableCredentials":
            asked.append(arguments)
            return {"AccessKeyId": "vended", "SecretAccessKey": "secret", "SessionToken": bucket.vend()}
        reply = real(client, operation, arguments)
        reply.get("Table", {})["IsRegisteredWithLakeFormation"] = True
        return reply

    monkeypatch.setattr(BaseClient, "_make_api_call", call)
    bucket.takes_own_keys = False
    table = open_table(f"{schema}.t", {"endpoint_url": bucket.options["endpoint_url"]}, catalog=glue)
    table.append(rows([2]))
    assert_rows(table.scan(), rows([1, 2]))
    assert asked[0] == {
        "TableArn": f"arn:aws:glue:us-east-1:123456789012:table/{schema}/t",
        "Permissions": ["ALL"],
    }
    with pytest.raises(UnsupportedError, match="has it as csv"):
        open_table(f"{schema}.csv", catalog=glue)


@pytest.mark.parametrize("prefix", [["a"], ["a", "b"]])
def test_a_folder_that_was_in_use_stays_so_whatever_glue_has(glue, schema, tmp_path, instance, prefix):
    prefix = [f"{schema}{prefix[0]}", *prefix[1:]]
    other = create_table(
        f"{prefix[0]}.events", rows([1]).schema, "delta", catalog=glue, location=str(tmp_path / "prod")
    )
    Shop(Pipeline(tmp_path, "delta", instance), prefix).tick(rows([1]), count=1)
    Shop(Pipeline(tmp_path, "delta", instance, catalog=glue), prefix).tick(rows([2]), count=1)
    assert_rows(open_table(tmp_path.joinpath(*prefix, "events")).scan(), rows([1, 2]))
    assert other.scan().collect().is_empty()


def test_an_empty_table_of_another_definition_is_not_registered(unity, tmp_path):
    def create(schema, **options):
        return create_table("a.t", schema, catalog=unity.settings, location=str(tmp_path), **options)

    unity.may_create, schema = False, rows([1]).schema
    with pytest.raises(StorageError, match="refused to create"):
        create(schema, primary_key="id")
    unity.may_create = True
    for other in (lambda: create(schema), lambda: create({"id": pl.Int64}, primary_key="id")):
        with pytest.raises(TableExistsError, match="delete the folder"):
            other()
    assert create(schema, primary_key="id").version == 0


def test_an_open_table_follows_its_name(unity, tmp_path):
    def create(place):
        return create_table("a.t", rows([1]).schema, catalog=unity.settings, location=str(tmp_path / place))

    table = create("old")
    unity.tables.clear()
    with pytest.raises(TableNotFoundError):
        table.append(rows([1]))
    new = create("new")
    table.append(rows([2]))
    assert_rows(new.scan(), rows([2]))
    assert open_table(tmp_path / "old").version == 0
