import json
import shutil
import subprocess
import sys
import uuid
from contextlib import nullcontext
from datetime import time, timedelta
from pathlib import Path

import dagster as dg
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dagster_lake import (
    Changes,
    DamagedTableError,
    GapError,
    InputError,
    SchemaError,
    UnsupportedError,
    VersionNotFoundError,
    create_table,
    lake_asset,
    open_table,
)
from dagster_lake.formats.iceberg.metadata.manifests import Entry
from dagster_lake.formats.iceberg.write.manifest_writer import ManifestWriter
from tests.checks import (
    assert_others_agree,
    assert_rows,
    duckdb_rows,
    files_of,
    pyiceberg_table,
    tuples,
    untouched,
)

ROWS = pl.DataFrame({"id": range(200), "v": "a"})
NOW = {"older_than": timedelta(0), "force": True}


def forge(table, change):
    """Commit changed metadata, as another engine would."""
    metadata = table._handle.head().native
    changed = json.loads(json.dumps(metadata.json))
    change(changed)
    assert table._handle.format._pointer.swap(metadata, changed)


def roll_back(table, version):
    forge(
        table,
        lambda m: m.update(
            {"current-snapshot-id": version, "refs": {"main": {"snapshot-id": version, "type": "branch"}}}
        ),
    )


def test_a_new_table_has_no_version(tmp_path):
    table = create_table(tmp_path, ROWS.schema, format="iceberg")
    assert (table.version, table.history(), table.snapshot().version) == (None, [], None)
    assert table.scan().collect().equals(ROWS.clear())
    assert table.expire(**NOW).files_deleted == []
    assert_others_agree(table)


def test_summaries_tell_other_engines_what_happened(make_table):
    table = make_table(ROWS, primary_key="id")
    table.delete("id = 0")
    table.merge(ROWS[1])
    table.compact(purge=True)
    names = ["total-records", "total-data-files", "total-delete-files", "total-position-deletes"]
    told = [
        (s.summary.operation.value, *(int(s.summary[name]) for name in names))
        for s in pyiceberg_table(table).snapshots()
    ]
    assert told == [
        ("append", 200, 1, 0, 0),
        ("delete", 200, 1, 1, 1),
        ("overwrite", 201, 2, 1, 2),
        ("replace", 199, 1, 0, 0),
    ]


def test_manifests_are_merged_as_they_pile_up(make_table):
    table = make_table(ROWS[0])
    for index in range(1, 70):
        table.append(ROWS[index])
    theirs = pyiceberg_table(table)
    assert max(len(each.manifests(theirs.io)) for each in theirs.snapshots()) <= 15
    assert table.scan().collect().equals(ROWS.head(70))
    assert_others_agree(table)


def test_expiry_leaves_only_what_the_kept_snapshots_reach(make_table):
    table = make_table(ROWS, primary_key="id")
    for index in range(3):
        table.merge(ROWS[index])
    table.compact(purge=True)
    table.expire(**NOW)
    theirs = pyiceberg_table(table)
    [snapshot] = theirs.snapshots()
    reached = [snapshot.manifest_list, *(each.manifest_path for each in snapshot.manifests(theirs.io))]
    reached += [task.file.file_path for task in theirs.scan().plan_files()]
    assert {f"file://{path}" for path in files_of(table) if path.suffix in {".avro", ".parquet"}} == set(
        reached
    )
    assert len(list(Path(table.uri).glob("metadata/*.metadata.json"))) <= 2


def test_tags_and_branches_are_pins_that_expiry_keeps(pipeline):
    table = pipeline.source("source", ROWS)
    table.create_tag("all")
    few = table.overwrite(ROWS.head(2)).version
    forge(table, lambda m: m["refs"].update(audit={"snapshot-id": few, "type": "branch"}))
    for count in (1, 3):
        table.overwrite(ROWS.head(count))
    assert len(table.expire(**NOW).files_deleted) == 1

    asset = lake_asset(name="out", ins={"source": dg.AssetIn(metadata={"version": "audit"})})(
        lambda source: source
    )
    assert pipeline.run(asset)["out"]["row_count"] == 2
    assert (
        pipeline.run(lake_asset(name="out")(lambda source: source), versions="source=all")["out"]["row_count"]
        == 200
    )
    for change in (lambda: table.create_tag("all"), lambda: table.drop_tag("audit")):
        with pytest.raises(InputError):
            change()
    table.drop_tag("all")
    assert table.named_versions() == {"main": table.version, "audit": few}
    with pytest.raises(VersionNotFoundError, match="no tag or branch"):
        table.scan(version="all")


@pytest.mark.below_dagster
def test_a_rollback_takes_a_targets_cursors_back_and_is_a_gap_in_a_source(pipeline):
    @lake_asset(mode="append")
    def target(source: Changes):
        return source.upserts

    source = pipeline.source("source", ROWS[0])
    first, written = source.version, int(pipeline.run(target)["target"]["version"])
    source.append(ROWS[1])
    pipeline.run(target)
    roll_back(pipeline.lake.table("target"), written)
    pipeline.run(target)
    assert pipeline.rows("target", "id") == [(0,), (1,)]
    roll_back(source, first)
    with pytest.raises(GapError, match="rolled back"):
        pipeline.run(target)


@pytest.mark.below_dagster
def test_a_column_replaced_without_a_snapshot_is_a_gap_once(pipeline):
    @lake_asset(mode="append", on_gap="rebuild")
    def target(source: Changes):
        return source.upserts

    def replace_column(metadata):
        fields = [
            metadata["schemas"][0]["fields"][0],
            {"id": 3, "name": "v", "type": "string", "required": False},
        ]
        metadata["schemas"].append({"type": "struct", "schema-id": 1, "fields": fields})
        metadata.update({"current-schema-id": 1, "last-column-id": 3})

    source = pipeline.source("source", ROWS[0])
    pipeline.run(target)
    forge(source, replace_column)
    assert [pipeline.run(target)["target"]["refresh"] for _ in range(2)] == ["full", "unchanged"]
    assert pipeline.rows("target") == [(0, None)]


def upsert_by_equality(table, rows):
    """As Flink does: new rows, and in the same commit a delete of their keys that spares them."""
    table.append(rows)
    state, path = table._handle.head(), f"{table.uri}/data/{uuid.uuid4()}-deletes.parquet"
    pq.write_table(
        rows.select("id")
        .to_arrow()
        .cast(pa.schema([pa.field("id", pa.int64(), metadata={"PARQUET:field_id": "1"})])),
        path,
    )
    file = {"content": 2, "file_path": path, "file_format": "PARQUET", "equality_ids": [1]}
    file |= {"record_count": rows.height, "file_size_in_bytes": Path(path).stat().st_size}
    entry = Entry(file, 0, state.version, state.order, state.order, {})
    told = ManifestWriter(state.reader, state.native, state.snapshot).write(
        state.manifests, [entry], [], forgets=False
    )
    forge(table, lambda m: m["snapshots"][-1].update(told, summary={"operation": "overwrite"}))


def test_changes_and_writes_over_equality_deletes(make_table):
    table = make_table(ROWS, primary_key="id")
    since = table.version
    for value in "bc":
        upsert_by_equality(table, ROWS.head(2).with_columns(v=pl.lit(value)))
    assert_rows(duckdb_rows(table), table.scan())
    table.delete("id IN (1, 2)")
    assert tuples(table.changes(since).frame, "_change_type", "id", "v") == [
        ("delete", 1, "a"),
        ("delete", 2, "a"),
        ("update_postimage", 0, "c"),
        ("update_preimage", 0, "a"),
    ]
    assert_rows(duckdb_rows(table), table.scan())
    table.compact(purge=True)
    assert table.snapshot().files().select("rows", "dead_rows").rows() == [(198, 0)]
    assert_others_agree(table)


def test_a_minor_compaction_rewrites_only_the_files_that_equality_deletes_hit(make_table):
    table = make_table(ROWS, primary_key="id")
    for value in "bc":
        upsert_by_equality(table, ROWS.head(2).with_columns(v=pl.lit(value)))
    before, since, newest = table.scan().collect(), table.version, table.snapshot().files()["path"][-1]
    assert table.compact(minor=True).files_removed == 2
    assert table._handle.head().deletes == []
    assert newest in table.snapshot().files()["path"]
    assert table.changes(since).is_empty
    assert not table.compact(minor=True).committed
    assert_rows(table.scan(), before)
    assert_others_agree(table)


def test_a_purge_drops_an_equality_delete_that_hits_no_row(make_table):
    table = make_table(ROWS, primary_key="id")
    upsert_by_equality(table, ROWS.head(1).with_columns(id=pl.lit(-1, pl.Int64)))
    table.append(ROWS.head(1).with_columns(id=pl.lit(-2, pl.Int64)))
    assert table.compact(1, purge=True).committed
    assert table._handle.head().deletes == []
    assert not table.compact(1, purge=True).committed


def test_version_3_has_one_vector_a_file(make_table):
    table = make_table(ROWS, primary_key="id")
    table.delete("id = 0")
    table.set_properties({"format-version": "3"})
    table.delete("id = 1")
    table.merge(ROWS[2].with_columns(v=pl.lit("b")))
    [vector] = table._handle.head().deletes
    assert (vector.file["file_format"], vector.file["record_count"]) == ("PUFFIN", 3)
    assert table.scan().collect().height == 198
    assert_others_agree(table)


def test_uuids_times_and_write_defaults(make_table):
    table = make_table(pl.DataFrame({"at": [time(1, 2, 3, 4)]}))
    added = [
        {"id": 2, "name": "key", "type": "uuid", "required": False},
        {"id": 3, "name": "n", "type": "int", "required": False, "initial-default": 1, "write-default": 2},
    ]
    forge(table, lambda m: (m["schemas"][0]["fields"].extend(added), m.update({"last-column-id": 3})))
    table.set_layout(partition_by="at")
    key = uuid.uuid4()
    table.append(pl.DataFrame({"at": [time(5)], "key": [key.bytes]}), schema_mode="merge")
    assert tuples(table.scan()) == [(time(1, 2, 3, 4), None, 1), (time(5), key.bytes, 2)]
    assert pyiceberg_table(table).scan("n = 2").to_arrow()["key"].to_pylist() == [key]
    with untouched(table), pytest.raises(SchemaError, match="'key'"):
        table.append(pl.DataFrame({"at": [time(5)], "key": [b"short"]}), schema_mode="merge")


def test_a_moved_table_and_a_metadata_file_are_read_and_not_written(make_table, tmp_path):
    table = make_table(ROWS, primary_key="id")
    table.delete("id = 0")
    pinned = open_table(f"{table.uri}/metadata/v2.metadata.json")
    assert_rows(pinned.scan(), ROWS)
    with pytest.raises(UnsupportedError, match="read-only"):
        pinned.append(ROWS)
    moved = open_table(shutil.move(table.uri, tmp_path / "moved"))
    assert_rows(moved.scan(), ROWS.tail(-1))
    with untouched(moved), pytest.raises(UnsupportedError, match="moved or copied"):
        moved.append(ROWS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update({"format-version": 1}), "format version 1"),
        (
            lambda m: m["schemas"][0]["fields"].append({"id": 9, "name": "t", "type": "timestamp_ns"}),
            "timestamp_ns",
        ),
        (
            lambda m: m["partition-specs"][0]["fields"].append(
                {"source-id": 1, "name": "z", "transform": "zorder"}
            ),
            "zorder",
        ),
    ],
)
def test_what_we_cannot_write_is_refused_by_name(make_table, change, message):
    table = make_table(ROWS)
    forge(table, change)
    assert open_table(table.uri).scan().filter(id=1).collect().height == 1
    with untouched(table), pytest.raises(UnsupportedError, match=message):
        table.delete("id = 1")


def test_what_iceberg_lacks_is_refused(make_table):
    table = make_table(pl.DataFrame({"n": pl.Series([1], dtype=pl.Int32), "a": [{"b": 1}]}))
    for change in (
        lambda: table.add_constraint("positive", "n > 0"),
        lambda: table.widen_column("n", pl.Float64),
        lambda: table.add_columns({"a.b": pl.Int64}),
    ):
        with untouched(table), pytest.raises((UnsupportedError, SchemaError)):
            change()


@pytest.mark.parametrize(
    "pattern", ["metadata/v3.*", "metadata/snap-*", "metadata/*-m0.avro", "data/*-deletes.*"]
)
@pytest.mark.parametrize("version", ["2", "3"])
def test_a_truncated_file_is_named(make_table, pattern, version):
    table = make_table(ROWS, primary_key="id", table_properties={"format-version": version})
    table.delete("id = 0")
    path = max(Path(table.uri).glob(pattern), key=lambda each: each.stat().st_mtime_ns)
    whole = path.read_bytes()
    sizes = [20]
    if path.suffix == ".avro":
        sizes += [len(whole) - 20, whole.index(whole[-16:]) + 16]  # The last is a valid file of no records.
    for size in sizes:
        path.write_bytes(whole[:size])
        with pytest.raises(DamagedTableError, match=path.name):
            open_table(table.uri).scan().collect()


def test_pyiceberg_is_not_imported_for_tables_in_folders(tmp_path):
    script = f"""
import sys, polars as pl, dagster_lake as lake
for format in ("delta", "iceberg"):
    table = lake.create_table({str(tmp_path)!r} + "/" + format, {{"id": pl.Int64}}, format)
    table.append(pl.DataFrame({{"id": [1]}}))
print([name for name in sys.modules if name.startswith("pyiceberg")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def foreign_snapshot(table):
    """Another engine's maintenance, which moves no row."""

    def add(metadata):
        parent = next(
            each for each in metadata["snapshots"] if each["snapshot-id"] == metadata["current-snapshot-id"]
        )
        number = metadata["last-sequence-number"] = metadata["last-sequence-number"] + 1
        own = {"snapshot-id": number, "sequence-number": number, "parent-snapshot-id": parent["snapshot-id"]}
        metadata["snapshots"].append(parent | own | {"summary": {"operation": "replace"}})

    forge(table, add)
    roll_back(table, table._handle.head().native.json["last-sequence-number"])


@pytest.mark.parametrize("is_rolled_back", [False, True])
@pytest.mark.below_dagster
def test_cursors_outlive_a_foreign_expiry_unless_they_were_abandoned(pipeline, is_rolled_back):
    @lake_asset(mode="append")
    def target(source: Changes):
        return source.upserts

    source = pipeline.source("source", ROWS[0])
    first = int(pipeline.run(target)["target"]["version"])
    source.append(ROWS[1])
    pipeline.run(target)
    table = pipeline.lake.table("target")
    if is_rolled_back:
        roll_back(table, first)
    for _ in range(2):
        foreign_snapshot(table)
    forge(table, lambda m: m.update(snapshots=m["snapshots"][-1:]))
    with pytest.raises(GapError, match="no cursor") if is_rolled_back else nullcontext():
        assert pipeline.run(target)["target"]["refresh"] == "unchanged"


def test_a_summary_without_counts_hides_no_change(make_table):
    table = make_table(ROWS, primary_key="id")
    since = table.version
    table.delete("id = 1")
    forge(
        table, lambda m: m["snapshots"][-1].update(summary={"operation": "delete", "total-data-files": "1"})
    )
    assert tuples(table.changes(since).deletes) == [(1, "a")]


def test_a_restore_keeps_a_promotion_and_a_tag_keeps_its_state(make_table):
    events = pl.DataFrame({"id": [1], "seq": 5}, schema_overrides={"id": pl.Int32, "seq": pl.Int64})
    table = make_table(events, primary_key="id", partition_by="id")
    table.merge(events, sequence_by="seq", delete_when="seq = 5")
    table.create_tag("then")
    table.widen_column("id", pl.Int64)
    for id in (2**40, 3):
        table.merge(
            pl.DataFrame({"id": [id, id + 1], "seq": [5, 6]}), sequence_by="seq", delete_when="seq = 5"
        )
    table.expire(**NOW)
    table.restore("then")
    assert table.schema.field("id").type == pa.int64()
    assert not table.merge(events.with_columns(seq=4), sequence_by="seq").committed
    assert_others_agree(table)
