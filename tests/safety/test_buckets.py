import base64
import sys
import traceback
import uuid
from datetime import timedelta

import dagster as dg
import fsspec
import numpy as np
import polars as pl
import pytest
from deltalake import DeltaTable
from fsspec.implementations.memory import MemoryFileSystem

from dagster_lake import (
    LakeIOManager,
    LakeResource,
    StorageError,
    TableNotFoundError,
    UnsupportedError,
    create_table,
    lake_asset,
    open_table,
)
from dagster_lake.storage.redaction import redacted
from dagster_lake.storage.store import Names, Store
from tests import services
from tests.checks import assert_others_agree, files_of, tuples
from tests.orchestration.harness import QUIET
from tests.parts import FORMATS
from tests.safety.effort import IS_STRESS
from tests.safety.proxy import proxy, refusal

ROWS = pl.DataFrame({"id": range(200), "part": ["a b", "c/d%?#"] * 100, "v": 0})
STORES = ["s3", "az", *["gs"] * IS_STRESS]


def new_uri():
    return f"s3://tables/{uuid.uuid4().hex}"


@pytest.mark.part("stores")
def test_azures_spellings_name_one_table(buckets):
    name, options = uuid.uuid4().hex, buckets("az")
    table = create_table(
        f"wasbs://tables@lake.blob.core.windows.net/{name}",
        ROWS.schema,
        "iceberg",
        "id",
        storage_options=options,
    )
    table.append(ROWS)
    other = open_table(f"abfss://tables@lake.dfs.core.windows.net/{name}", options)
    other.delete("id > 0")
    assert tuples(table.scan(), "id") == [(0,)]
    onelake = f"abfss://tables@onelake.dfs.fabric.microsoft.com/{name}.Lakehouse/Tables/t"
    create_table(onelake, ROWS.schema, storage_options=options).append(ROWS)
    assert (
        open_table(f"az://tables/{name}.Lakehouse/Tables/t", options).scan().collect().height == ROWS.height
    )


@pytest.mark.parametrize(
    ("store", "format"),
    [
        *(pytest.param("s3", each, marks=pytest.mark.smoke) for each in FORMATS),
        *((each, "delta") for each in STORES[1:]),  # `make stress` runs the whole table suite there.
    ],
)
@pytest.mark.part("stores")
def test_a_table_lives_its_life_in_a_bucket(place, format, store):
    table = create_table(f"{place(store)}/table", ROWS.schema, format, "id", "part")
    since = table.append(ROWS).version
    table.merge(ROWS[:3].with_columns(v=1), sequence_by="v", delete_when="id = 0")
    assert tuples(open_table(table.uri).changes(since).upserts.filter(v=1), "id") == [(1,), (2,)]
    table.compact(purge=True)
    assert table.expire(timedelta(0), force=True).files_deleted
    assert table.remove_orphans(timedelta(0), force=True) == []
    assert table.scan().select(pl.len(), pl.sum("v")).collect().row(0) == (199, 2)
    assert_others_agree(table)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.part("stores")
def test_a_missing_bucket_is_not_a_missing_table(buckets, store):
    with pytest.raises(StorageError, match="no bucket 'nowhere'"):
        open_table(f"{store}://nowhere/table", buckets(store))
    with pytest.raises(TableNotFoundError):
        open_table(f"{store}://tables/nowhere", buckets(store))


@pytest.mark.parametrize("store", ["s3", "az"])
@pytest.mark.part("stores")
def test_a_wrong_key_gives_a_short_error_without_it(buckets, store):
    right, wrong = (base64.b64encode(each).decode() for each in (services.SECRET.encode(), b"the-wrong-key"))
    options = {
        name: value.replace(right, wrong).replace(services.SECRET, wrong)
        for name, value in buckets(store).items()
    }
    with pytest.raises(StorageError, match="credentials") as caught:
        open_table(f"{store}://tables/table", options)
    assert len(str(caught.value)) < 600
    assert wrong not in "".join(traceback.format_exception(caught.value))


@pytest.mark.part("stores")
def test_a_secret_that_a_server_repeats_is_hidden(buckets):
    with (
        proxy(buckets("s3"), lambda *_: refusal(400, "Odd", f"Not {services.SECRET}.")) as (options, _),
        pytest.raises(StorageError, match=r"Not \*\*\*") as caught,
    ):
        open_table(new_uri(), options)
    assert services.SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gs", raising=False)
    with pytest.raises(StorageError, match=r"dagster-lake\[gcs\]"):
        open_table("gs://bucket/table")


def test_a_store_that_ignores_put_if_absent_is_refused(format, tmp_path):
    class Careless(MemoryFileSystem):
        protocol = "careless"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("careless://")

        def pipe_file(self, path, value, mode=None):
            super().pipe_file(path, value)

    fsspec.register_implementation("careless", Careless, clobber=True)
    with pytest.raises(UnsupportedError, match="ignores put-if-absent"):
        create_table(f"careless://{tmp_path}", ROWS.schema, format)
    assert not Careless().find(str(tmp_path))


@pytest.mark.part("stores")
def test_credentials_come_from_the_environment_and_go_nowhere(buckets, format, monkeypatch, instance):
    root, options = new_uri(), buckets("s3")
    monkeypatch.setenv("LAKE_SECRET", services.SECRET)
    given = {
        **options,
        "secret": dg.EnvVar("LAKE_SECRET"),
        "anon": "false",
        "client_kwargs": '{"region_name": "x"}',
    }
    manager = LakeIOManager(lake=LakeResource(root=root, format=format, storage_options=given))
    asset = lake_asset(name="a")(lambda: ROWS)
    run = dg.materialize([asset], QUIET, instance, {"io_manager": manager})
    assert services.SECRET not in repr([instance.all_logs(run.run_id), instance.get_run_by_id(run.run_id)])

    chain = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "ENDPOINT_URL": "endpoint_url"}
    for variable, name in chain.items():
        monkeypatch.setenv(f"AWS_{variable}", options[name])
    table = open_table(f"{root}/a")
    assert table.scan().collect().height == 200
    assert not any(services.SECRET.encode() in path.read_bytes() for path in files_of(table))
    if format == "delta":
        theirs = DeltaTable(table.uri, storage_options={"allow_http": "true", "region": "us-east-1"})
        assert theirs.scan().read_all().num_rows == 200


@pytest.mark.parametrize("trouble", ["contested", "throttled", "reply lost"])
@pytest.mark.part("stores")
def test_a_commit_lands_once_through_trouble(buckets, format, trouble):
    uri, hit = new_uri(), set()
    create_table(uri, ROWS.schema, format, storage_options=buckets("s3"))

    def tamper(method, path, forward):
        if method != "PUT" or path in hit or not path.endswith((".json", "commit", "lock")):
            return forward()
        hit.add(path)
        if trouble == "reply lost":
            forward()  # The client's own retry then meets a 412.
        codes = {"contested": (409, "ConditionalRequestConflict"), "throttled": (503, "SlowDown")}
        return refusal(*codes.get(trouble, (500, "InternalError")))

    with proxy(buckets("s3"), tamper) as (options, _):
        table = open_table(uri, options)
        assert table.append(ROWS).version == table.version
        assert table.scan().collect().height == 200
    assert hit


@pytest.mark.part("stores")
def test_a_listing_has_every_page_and_is_never_stale(buckets):
    uri = new_uri()
    ours, theirs = Store(uri, buckets("s3")), fsspec.filesystem("s3", **buckets("s3"))
    names = [f"{number:04}" for number in range(1_100)]
    theirs.pipe({f"{uri}/f/{name}": b"" for name in names[:-1]})
    assert list(ours.names("f")) == names[:-1]
    theirs.pipe_file(f"{uri}/f/{names[-1]}", b"")
    assert [each.name for each in ours.list("f", Names(after="0049"))] == names[50:]


@pytest.mark.part("stores")
def test_a_scan_fetches_only_the_ranges_that_it_needs(buckets, format):
    uri, random = new_uri(), np.random.default_rng(0)
    rows = pl.DataFrame({name: random.random(300_000) for name in "abcdef"})
    table = create_table(uri, rows.schema, format, storage_options=buckets("s3"))
    table.append(rows)
    with proxy(buckets("s3")) as (options, requests):
        assert open_table(uri, options).scan().select("c", "d").collect().equals(rows.select("c", "d"))
    fetched = [each.received for each in requests if each.path.endswith(".parquet")]
    assert len(fetched) <= 6
    assert sum(fetched) < 0.4 * table.snapshot().files()["size"].sum()


@pytest.mark.parametrize("name", ["token", "header.Authorization"])
def test_a_secret_with_a_line_end_is_hidden(name):
    words, cause = redacted(ValueError(repr("Bearer abc123\n")), {name: "abc123\n"})
    assert "abc123" not in words
    assert cause is None


@pytest.mark.parametrize("store", STORES)
@pytest.mark.part("stores")
def test_a_file_replaced_within_a_second_is_another_file(place, store):
    folder, entries = Store(str(place(store))), set()
    for content in (b"1", b"2", b"3"):
        folder.put("log/file", content)
        entries.update(folder.list("log"))
    assert len(entries) == 3
