"""A mirror shows its source's rows in another format, over the same files."""

import shutil
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest

from dagster_lake import (
    InputError,
    LakeIOManager,
    LakeResource,
    UnsupportedError,
    build_mirror_asset,
    convert_table,
    create_table,
    open_table,
)
from dagster_lake.formats.hudi.write.publish import Publication
from dagster_lake.storage.store import Store
from dagster_lake.table.transaction import commit
from tests.checks import assert_others_agree, assert_rows, data_files, files_of, untouched

pytestmark = pytest.mark.below_dagster

PAIRS = [("delta", "iceberg"), ("iceberg", "delta"), ("hudi", "delta"), ("hudi", "iceberg")]
NOW = {"older_than": timedelta(0), "force": True}

each_pair = pytest.mark.parametrize(("format", "target"), PAIRS)


def orders(ids, amount=1.5):
    rows = pl.DataFrame({"id": ids, "amount": amount})
    return rows.with_columns(
        region=pl.format("r {}", pl.col("id") % 2),
        lines=pl.concat_list(pl.struct(item="id")),
        at=pl.col("id").cast(pl.Datetime("us", "UTC")),
    )


class Mirrored:
    def __init__(self, pipeline, target, rows, **options):
        row_updates = "copy_on_write" if pipeline.lake.format == "hudi" else "merge_on_read"
        self.source = pipeline.source(
            "orders", rows, **{"primary_key": "id", "row_updates": row_updates} | options
        )
        self.pipeline, self.name = pipeline, f"orders_{target}"
        self.asset = build_mirror_asset("orders", target)

    @property
    def table(self):
        return self.pipeline.lake.table(self.name)

    def refresh(self, **tags):
        return self.pipeline.run(self.asset, **tags)[self.name]

    def follows(self, agree=assert_others_agree):
        shown = self.refresh()
        assert_rows(self.table.scan(), self.source.scan())
        agree(self.table)
        assert data_files(self.table) == []
        return shown


def goes_through_a_tables_life(mirrored, agree):
    source = mirrored.source
    source.delete("id = 3")
    assert mirrored.follows(agree)["refresh"] == "full"
    first = source.version
    source.merge(orders([4, 5, 1000], 2.5))
    source.delete("id = 6")
    merged = mirrored.follows(agree)
    assert merged["refresh"] == "incremental"
    source.compact(purge=True)
    assert mirrored.follows(agree)["data_version"] == merged["data_version"]
    source.restore(first)
    mirrored.follows(agree)
    source.append(orders([2000]).with_columns(note=pl.lit("new")), schema_mode="merge")
    mirrored.follows(agree)


@each_pair
def test_a_mirror_follows_its_source(pipeline, format, target):
    mirrored = Mirrored(pipeline, target, orders(range(400)), partition_by="region")
    goes_through_a_tables_life(mirrored, assert_others_agree)
    assert (mirrored.table.partition_by, mirrored.table.primary_key) == (["region"], ["id"])
    with untouched(mirrored.table):
        assert mirrored.refresh()["refresh"] == "unchanged"


@pytest.mark.parametrize(("format", "target"), PAIRS[:2])
@pytest.mark.through_dagster
def test_only_what_changed_is_listed_and_a_mask_can_go(pipeline, format, target):
    mirrored = Mirrored(pipeline, target, orders(range(400)))
    whole = mirrored.source.version
    mirrored.refresh()
    since = mirrored.table.version
    mirrored.source.merge(orders([7], 9.0))
    shown = mirrored.follows()
    assert (shown["rows_inserted"], shown["rows_deleted"], shown["rows_read"]) == (1, 1, 0)
    assert mirrored.table.changes(since).frame.select("id", "amount").collect().rows() == [(7, 1.5), (7, 9.0)]
    mirrored.source.restore(whole)
    mirrored.follows()


@each_pair
def test_neither_tables_maintenance_breaks_the_other(pipeline, format, target):
    mirrored = Mirrored(pipeline, target, orders(range(400)))
    source, old = mirrored.source, int(mirrored.refresh()["version"])
    [first_file] = data_files(source)
    source.overwrite(orders([1]))
    for _ in range(2):
        assert source.expire(**NOW).held_by == [f"{mirrored.table.uri} (mirror)"]
        source.remove_orphans(**NOW)
        assert_rows(mirrored.table.scan(old), orders(range(400)))
        mirrored.follows()
    with untouched(source):
        mirrored.table.expire(**NOW)
        mirrored.table.remove_orphans(**NOW)
    mirrored.refresh()
    assert source.expire(**NOW).held_by == []
    assert Path(source.uri, first_file) not in files_of(source)
    mirrored.follows()


@each_pair
def test_a_mirror_is_read_only(pipeline, format, target):
    mirrored = Mirrored(pipeline, target, orders([1]))
    mirrored.refresh()
    table = mirrored.table
    with untouched(table):
        for write in (lambda: table.append(orders([2])), table.compact, lambda: table.delete("id = 1")):
            with pytest.raises(UnsupportedError, match="mirror, and read-only"):
                write()


def changes_its_columns(pipeline, target, agree):
    mapping = {"delta.columnMapping.mode": "name"} if pipeline.lake.format == "delta" else {}
    mirrored = Mirrored(pipeline, target, orders([1, 2]).drop("lines"), table_properties=mapping)
    mirrored.refresh()
    mirrored.source.drop_column("region")
    mirrored.follows(agree)
    mirrored.source.rename_column("amount", "total")
    mirrored.source.add_columns({"region": pl.Int64})
    mirrored.source.append(orders([3]).select("id", "at", total="amount", region=pl.lit(7, pl.Int64)))
    if target == "delta":  # DuckDB would find the columns by name, and show wrong values.
        with (
            untouched(mirrored.table),
            pytest.raises(UnsupportedError, match=r"'total', since .* another name"),
        ):
            mirrored.refresh()
        mirrored.source.compact()
    mirrored.follows(agree)
    mirrored.source.overwrite(pl.DataFrame({"id": [1], "total": ["text"]}), schema_mode="overwrite")
    mirrored.follows(agree)


@pytest.mark.parametrize(("format", "target"), PAIRS[:2])
def test_renamed_dropped_and_replaced_columns_carry_over(pipeline, format, target):
    changes_its_columns(pipeline, target, assert_others_agree)


@pytest.mark.parametrize(("format", "target"), PAIRS[:1])
def test_a_mirror_goes_back_only_when_told(pipeline, format, target):
    mirrored = Mirrored(pipeline, target, orders([1]))
    pin = f"orders={mirrored.source.version}"
    mirrored.source.append(orders([2]))
    mirrored.refresh()
    with pytest.raises(InputError, match="lake/full_refresh"):
        mirrored.refresh(versions=pin)
    mirrored.refresh(versions=pin, full_refresh="true")
    assert_rows(mirrored.table.scan(), orders([1]))


@pytest.mark.parametrize(
    ("format", "target", "options", "told"),
    [
        ("hudi", "delta", {"row_updates": "merge_on_read"}, "merge-on-read"),
        (
            "delta",
            "iceberg",
            {"table_properties": {"delta.columnMapping.mode": "name"}},
            "'lines' no field id",
        ),
        ("delta", "delta", {}, "another `format`"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(pipeline, format, target, options, told):
    mirrored = Mirrored(pipeline, target, orders([1]), **options)
    with pytest.raises((UnsupportedError, InputError), match=told):
        mirrored.refresh()
    assert pipeline.rows(mirrored.name) is None
    assert mirrored.source.holds() == []


@pytest.mark.parametrize("format", ["iceberg"])
def test_delta_takes_a_widened_column_only_when_asked(pipeline, format):
    mirrored = Mirrored(pipeline, "delta", pl.DataFrame({"id": [1], "n": pl.Series([1], dtype=pl.Int32)}))
    mirrored.source.widen_column("n", pl.Int64)
    with pytest.raises(UnsupportedError, match=r"'n' as int64 while .* holds it as int32"):
        mirrored.refresh()
    mirrored.asset = build_mirror_asset(
        "orders", "delta", table_properties={"delta.enableTypeWidening": "true"}
    )
    mirrored.follows(lambda _: None)


@pytest.mark.parametrize("format", ["iceberg"])
def test_a_mirror_outlasts_a_change_of_partitioning(pipeline, format):
    mirrored = Mirrored(pipeline, "delta", orders(range(400)), partition_by="region")
    mirrored.source.delete("id = 2")
    mirrored.refresh()
    mirrored.source.set_layout(partition_by=[])
    mirrored.source.append(orders([1000, 1001]))
    mirrored.follows()
    assert mirrored.table.partition_by == []


@pytest.mark.parametrize("format", ["delta"])
def test_a_source_made_anew_under_the_same_file_names_is_listed_anew(pipeline, format):
    mirrored = Mirrored(pipeline, "iceberg", orders([0]))
    for id in (1, 7):
        shutil.rmtree(folder := Path(mirrored.source.uri))
        folder.mkdir()
        orders([id]).write_parquet(folder / "a.parquet")
        mirrored.source = convert_table(folder)
        mirrored.follows()
        assert mirrored.table.scan().filter(id=id).collect().height == 1


@pytest.mark.parametrize("format", ["delta"])
def test_a_tag_of_the_mirror_and_a_run_under_way_hold_the_source(pipeline, format):
    mirrored = Mirrored(pipeline, "iceberg", orders([1]))
    source, pin, real = mirrored.source, f"orders={mirrored.source.version}", Store.claim
    source.overwrite(orders([2]))
    mirrored.refresh()

    def claim(*arguments):
        with patch.object(Store, "claim", real):
            mirrored.refresh()
            source.expire(**NOW)
        return real(*arguments)

    with patch.object(Store, "claim", claim):
        mirrored.refresh(versions=pin, full_refresh="true")
    mirrored.table.create_tag("audit")
    for _ in range(2):
        mirrored.refresh()
        mirrored.table.expire(**NOW)
    source.expire(**NOW)
    assert_rows(mirrored.table.scan("audit"), orders([1]))


@pytest.mark.parametrize("format", ["iceberg"])
def test_a_mirror_that_was_not_made_holds_nothing(pipeline, format):
    mirrored = Mirrored(pipeline, "delta", pl.DataFrame({"id": [1], "region": ""}), partition_by="region")
    with pytest.raises(InputError, match="empty string"):
        mirrored.refresh()
    with pytest.raises(InputError, match="lies within it"):
        pipeline.run(build_mirror_asset("orders", "delta", uri=pipeline.lake.root))
    assert mirrored.source.holds() == []


@pytest.mark.parametrize(
    ("format", "target"), [("delta", "iceberg"), ("iceberg", "delta"), ("delta", "hudi")]
)
def test_a_table_is_never_made_a_mirror(pipeline, format, target):
    pipeline.source("orders", orders([1]))
    pipeline.lake = LakeResource(root=pipeline.lake.root, format=target)
    table = pipeline.source("other", orders([2]))
    with untouched(table), pytest.raises(InputError, match=r"other.*not a mirror"):
        pipeline.run(build_mirror_asset("orders", target, uri=table.uri))


@pytest.mark.parametrize(
    ("format", "target"), [("delta", "iceberg"), ("iceberg", "delta"), ("delta", "hudi")]
)
def test_a_table_that_is_made_during_the_first_run_is_kept(pipeline, format, target):
    source, uri = pipeline.source("orders", orders([1])), f"{pipeline.lake.root}/other"
    publish, rivals = commit.publish, [orders([2])]

    def after_a_rival(*arguments):
        while rivals:
            create_table(uri, (rows := rivals.pop()).schema, target).append(rows)
        return publish(*arguments)

    with patch.object(commit, "publish", after_a_rival), pytest.raises(InputError, match="not a mirror"):
        pipeline.run(build_mirror_asset("orders", target, uri=uri))
    assert_rows(open_table(uri).scan(), orders([2]))
    assert target == "hudi" or source.holds() == []


@pytest.mark.parametrize("format", ["delta"])
def test_a_hudi_mirror_whose_first_run_failed_is_made_by_the_next(pipeline, format):
    source, mirror = pipeline.source("orders", orders([1, 2])), build_mirror_asset("orders", "hudi")
    with (
        patch.object(Publication, "_write", side_effect=OSError("No space left")),
        pytest.raises(Exception, match="No space left"),
    ):
        pipeline.run(mirror)
    pipeline.run(mirror)
    assert_rows(pipeline.lake.table(mirror).scan(), source.scan())


@pytest.mark.parametrize("format", ["delta"])
def test_a_hudi_mirror_takes_properties_and_another_source(pipeline, format):
    for name, ids in [("orders", [1, 2]), ("renamed", [2, 3])]:
        source = pipeline.source(name, orders(ids))
        pipeline.run(build_mirror_asset(name, "hudi", key="shown", table_properties={"owner": "sales"}))
        assert_rows((table := pipeline.lake.table("shown")).scan(), source.scan())
        assert table.properties.items() >= {"owner": "sales", "lake.copyOf": name}.items()


@pytest.mark.part("stores")
@pytest.mark.parametrize("format", ["delta"])
def test_a_mirror_in_a_bucket_is_listed_in_a_catalog(pipeline, place, buckets, tmp_path, format):
    root = str(place("s3"))
    pipeline.lake = LakeResource(root=root, format=format)
    mirrored = Mirrored(pipeline, "iceberg", orders(range(400)), partition_by="region")
    names = {"endpoint": "endpoint_url", "access-key-id": "key", "secret-access-key": "secret"}
    catalog = {f"s3.{name}": buckets("s3")[ours] for name, ours in names.items()}
    catalog |= {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "s3.region": "us-east-1"}
    pipeline.lake = lake = LakeResource(root=root, catalog=catalog)
    pipeline.resources = {"io_manager": LakeIOManager(lake=lake)}

    def pyiceberg_agrees(table):
        from pyiceberg.catalog import load_catalog

        listed = load_catalog(**catalog).load_table(f"default.{mirrored.name}")
        assert_rows(listed.scan().to_arrow(), table.scan())

    goes_through_a_tables_life(mirrored, pyiceberg_agrees)


def test_a_hudi_mirror_copies_the_rows_that_change(pipeline):
    mirrored = Mirrored(pipeline, "hudi", orders(range(1000)), partition_by="region")
    source, first = mirrored.source, mirrored.source.version

    def follows():
        shown = mirrored.refresh()
        assert_rows(mirrored.table.scan(), source.scan())
        assert_others_agree(mirrored.table)
        return shown

    assert follows()["refresh"] == "full"
    source.merge(orders([4, 5, 1000], 2.5))
    source.delete("id = 6")
    merged = follows()
    assert (merged["refresh"], merged["rows_inserted"], merged["rows_deleted"]) == ("incremental", 3, 3)
    source.compact(purge=True)
    assert follows()["data_version"] == merged["data_version"]
    source.restore(first)
    follows()
    source.append(orders([2000]).with_columns(note=pl.lit("new")), schema_mode="merge")
    follows()
    mirrored.table.delete("id < 10")
    follows()
    assert (mirrored.table.format, len(source.holds())) == ("hudi", 1)
