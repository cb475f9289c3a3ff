"""Features are kept, or refused by name, and never turned on unasked."""

import json
import os
from contextlib import suppress
from datetime import date, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from dagster_lake import (
    Changes,
    ConstraintError,
    GapError,
    InputError,
    SchemaError,
    UnsupportedError,
    VersionNotFoundError,
    lake_asset,
    open_table,
)
from dagster_lake.formats.delta.metadata.statistics_writer import spell_parsed_statistics
from tests.checks import (
    assert_others_agree,
    assert_rows,
    before_publish,
    deltalake_rows,
    duckdb_rows,
    tuples,
    untouched,
)
from tests.formats.delta.logs import actions, commit_file, forge, forge_features, protocol

ROWS = pl.DataFrame({"id": [1, 2, 3], "n": pl.Series([1, 2, 3], dtype=pl.Int32)})


def test_a_new_table_gets_the_oldest_protocol_that_it_needs(make_table):
    assert protocol(make_table(ROWS)) == {"minReaderVersion": 1, "minWriterVersion": 2}
    assert protocol(make_table(ROWS.rename({"n": "my n"}))) == {"minReaderVersion": 2, "minWriterVersion": 5}
    assert protocol(make_table(ROWS, primary_key="id"))["readerFeatures"] == ["deletionVectors"]


@pytest.mark.parametrize(
    ("change", "key", "value"),
    [
        (lambda table: table.rename_column("n", "m"), "delta.columnMapping.mode", "name"),
        (lambda table: table.drop_column("n"), "delta.columnMapping.mode", "name"),
        (lambda table: table.add_columns({"my m": pl.Int8}), "delta.columnMapping.mode", "name"),
        (lambda table: table.widen_column("n", pl.Int64), "delta.enableTypeWidening", "true"),
        (
            lambda table: table.add_columns({"at": pl.Datetime("us")}),
            "delta.feature.timestampNtz",
            "supported",
        ),
    ],
)
def test_an_upgrade_waits_until_it_is_asked_for(make_table, change, key, value):
    table = make_table(ROWS)
    with untouched(table), pytest.raises(UnsupportedError, match=f"'{key}' to '{value}'"):
        change(table)
    table.set_properties({key: value})
    assert change(table).committed
    assert tuples(open_table(table.uri).scan(), "id") == [(1,), (2,), (3,)]


def test_partitioning_changes_only_with_all_rows_and_there_are_no_tags(make_table):
    table = make_table(ROWS)
    for change in (
        lambda: table.set_layout("n"),
        lambda: table.set_layout(sort_by="n"),
        lambda: table.create_tag("t"),
    ):
        with untouched(table), pytest.raises((InputError, UnsupportedError)):
            change()


def test_a_version_from_before_column_mapping_can_be_restored(make_table):
    table = make_table(ROWS)
    old = table.version
    table.set_properties({"delta.columnMapping.mode": "name"})
    table.rename_column("n", "m")
    table.restore(old)
    assert_rows(table.scan(), ROWS)
    assert_others_agree(table)


def test_a_merge_into_a_table_without_vectors_rewrites_files(tmp_path):
    rows = pl.DataFrame({"id": range(1000), "v": 0})
    write_deltalake(tmp_path, rows.to_arrow())
    table = open_table(tmp_path)
    before = protocol(table)
    table.merge(rows.head(1).with_columns(v=1), on="id")
    assert (protocol(table), table.snapshot().files()["dead_rows"].sum()) == (before, 0)
    assert_others_agree(table)


@pytest.mark.parametrize(
    ("forged", "name"),
    [
        ({"writers": ["futureFeature"]}, "futureFeature"),
        (
            {"writers": ["icebergCompatV2"], "properties": {"delta.enableIcebergCompatV2": "true"}},
            "icebergCompatV2",
        ),
        ({"writers": ["identityColumns"], "column_metadata": {"delta.identity.start": 1}}, "identityColumns"),
        (
            {"writers": ["allowColumnDefaults"], "column_metadata": {"CURRENT_DEFAULT": "1"}},
            "allowColumnDefaults",
        ),
    ],
)
def test_a_writer_feature_that_we_lack_is_refused_by_name(make_table, forged, name):
    table = make_table(ROWS)
    forge_features(table, **forged)
    assert_rows(table.scan(), ROWS)
    writes = [
        lambda: table.append(ROWS),
        lambda: table.delete("id = 1"),
        lambda: table.restore(1),
        table.compact,
    ]
    for write in [*writes, lambda: table.expire(timedelta(0), force=True)]:
        with untouched(table), pytest.raises(UnsupportedError, match=name):
            write()


def test_a_reader_feature_that_we_lack_is_refused_by_name(make_table):
    table = make_table(ROWS)
    forge_features(table, readers=["catalogManaged"])
    with pytest.raises(UnsupportedError, match=f"{table.uri}.*catalogManaged"):
        open_table(table.uri)


@pytest.mark.parametrize(
    "properties",
    [
        {"delta.enableIcebergCompatV2": "true"},
        {"delta.enableRowTracking": "true"},
        {"delta.columnMapping.mode": "id"},
        {"delta.columnMapping.maxColumnId": "0"},
        {"delta.appendOnly": "yes"},
        {"delta.checkpointInterval": "0"},
        {"delta.logRetentionDuration": "a while"},
    ],
)
def test_a_property_that_cannot_be_honoured_is_refused(make_table, properties):
    table = make_table(ROWS)
    with untouched(table), pytest.raises((InputError, UnsupportedError)):
        table.set_properties(properties)


def test_append_only_tables_take_appends_and_compaction_alone(make_table):
    table = make_table(ROWS, primary_key="id", table_properties={"delta.appendOnly": "true"})
    first = table.version
    table.merge(ROWS.with_columns(pl.col("id") + 3))
    assert table.compact().committed
    for write in (
        lambda: table.merge(ROWS),
        lambda: table.overwrite(ROWS),
        lambda: table.delete("id = 1"),
        lambda: table.restore(first),
    ):
        with untouched(table), pytest.raises(ConstraintError, match="append-only"):
            write()


def test_constraints_hold_for_stored_and_new_rows(make_table):
    table = make_table(ROWS, table_properties={"delta.columnMapping.mode": "name"})
    with untouched(table), pytest.raises(ConstraintError, match=r"'n': 3.*'small' \(n < 3\)"):
        table.add_constraint("small", "n < 3")
    table.add_constraint("Small", "n < 4")
    assert table.constraints == {"small": "n < 4"}
    for value in (4, None):
        with untouched(table), pytest.raises(ConstraintError, match="'small'"):
            table.update({"n": value}, "id = 1")
    with pytest.raises(SchemaError, match=r"'small'.*needs 'n'"):
        table.rename_column("n", "m")
    table.drop_constraint("small")
    with (
        before_publish(table, lambda: open_table(table.uri).add_constraint("small", "n < 4")),
        pytest.raises(ConstraintError),
    ):
        table.append(ROWS.with_columns(pl.col("n") + 5))
    assert_rows(table.scan(), ROWS)


def test_invariants_and_generated_columns(make_table):
    table = make_table(ROWS.clear())
    invariant = json.dumps({"expression": {"expression": "n < 10"}})
    metadata = {"delta.generationExpression": "id * 2", "delta.invariants": invariant}
    forge_features(table, writers=["generatedColumns", "invariants"], column_metadata=metadata)
    table.append(ROWS.drop("n"))
    table.merge(pl.DataFrame({"id": [3, 4]}), on="id")
    assert tuples(table.scan()) == [(id, id * 2) for id in (1, 2, 3, 4)]
    for rows, rule in ((ROWS, "generated column 'n'"), (pl.DataFrame({"id": [5]}), "invariant of 'n'")):
        with untouched(table), pytest.raises(ConstraintError, match=rule):
            table.append(rows)


@pytest.mark.parametrize(
    "rule", ["n + 7 % 3 = n + 1", "n % 5 * 3 = n * 3", "n > 5 IS FALSE", "n * 1.5BD < n * 2"]
)
def test_a_rule_that_some_sqlglot_misreads_is_kept_or_refused(make_table, rule):
    """Each is true of every row, and its opposite of none."""
    table = make_table(ROWS)
    with suppress(UnsupportedError):
        table.add_constraint("true", rule)
    with untouched(table), pytest.raises((ConstraintError, UnsupportedError)):
        table.add_constraint("false", f"NOT ({rule})")


def test_deltalake_and_we_read_each_others_change_feed(make_table):
    table = make_table(ROWS, partition_by="n", table_properties={"delta.enableChangeDataFeed": "true"})
    table.merge(pl.DataFrame({"id": [1, 9]}).with_columns(n=2), on="id")
    DeltaTable(table.uri).update({"id": "id + 10"}, predicate="id = 9")
    table.delete("id = 2")
    ours = table.changes(0, net=False).frame.drop("_commit_timestamp")
    theirs = pl.DataFrame(pa.table(DeltaTable(table.uri).load_cdf(starting_version=1).read_all()))
    assert_rows(ours, theirs.drop("_commit_timestamp"))
    assert ours.collect().height == 9


def test_in_commit_timestamps_rise_and_outlive_file_times(make_table):
    table = make_table(ROWS)
    table.set_properties({"delta.enableInCommitTimestamps": "true"})
    [metadata], [info] = actions(table, "metaData"), actions(table, "commitInfo")
    assert metadata["configuration"]["delta.inCommitTimestampEnablementVersion"] == str(table.version)
    assert metadata["configuration"]["delta.inCommitTimestampEnablementTimestamp"] == str(
        info["inCommitTimestamp"]
    )
    future = info["inCommitTimestamp"] + 10**9
    forge(table, {"commitInfo": {"inCommitTimestamp": future}})
    table.append(ROWS)
    assert actions(table, "commitInfo")[0]["inCommitTimestamp"] == future + 1
    assert [table.snapshot(timestamp=entry.timestamp).version for entry in table.history()] == [4, 3, 2, 1, 0]


def test_checkpoints_carry_what_other_engines_left(make_table):
    table = make_table(ROWS)
    forge_features(table, readers=["v2Checkpoint"], writers=["domainMetadata"])
    domains = [{"domainMetadata": {"domain": name, "configuration": "{}", "removed": False}} for name in "ab"]
    forge(table, *domains, {"txn": {"appId": "stream", "version": 7}})
    forge(table, {"domainMetadata": {"domain": "b", "configuration": "{}", "removed": True}})
    table.expire(timedelta(0), force=True)
    checkpoint = pl.read_parquet(f"{table.uri}/_delta_log/*.checkpoint.parquet")
    assert checkpoint["domainMetadata"].struct["domain"].drop_nulls().to_list() == ["a"]
    assert checkpoint["checkpointMetadata"].struct["version"].drop_nulls().to_list() == [table.version]
    assert DeltaTable(table.uri).transaction_version("stream") == 7


def test_the_tables_own_retention_outranks_a_shorter_age(make_table):
    table = make_table(
        ROWS, table_properties={"delta.deletedFileRetentionDuration": "interval 1 week 2 days"}
    )
    table.overwrite(ROWS)
    table.append(ROWS)
    for version in range(4):
        then = (datetime.now() - timedelta(days=8, hours=-version)).timestamp()
        os.utime(commit_file(table, version), (then, then))
    assert table.expire().files_deleted == []
    assert len(table.expire(force=True).files_deleted) == 1


def test_an_expiry_with_no_age_passes_commit_times_that_run_ahead(make_table):
    table = make_table(ROWS)
    table.overwrite(ROWS)
    soon = (datetime.now() + timedelta(minutes=1)).timestamp()
    os.utime(commit_file(table, table.version), (soon, soon))
    assert len(table.expire(timedelta(0), force=True).files_deleted) == 1


def test_statistics_are_spelled_as_the_protocol_says(make_table):
    rows = pl.DataFrame(
        {"local": [datetime(2024, 1, 1, 0, 0, 0, 1500)], "day": date(1, 1, 1), "x": float("nan")}
    )
    table = make_table(rows.with_columns(d=pl.lit("9" * 32 + ".999999").cast(pl.Decimal(38, 6))))
    bounds = json.loads(actions(table, "add")[0]["stats"], parse_float=str)["minValues"]
    assert bounds == {"local": "2024-01-01T00:00:00.001", "day": "0001-01-01", "d": "9" * 32 + ".999999"}


@pytest.mark.below_dagster
def test_our_expiry_does_not_hide_another_engines_overwrite(pipeline):
    @lake_asset(mode="append")
    def target(source: Changes):
        return source.upserts

    pipeline.source("source", ROWS)
    pipeline.run(target)
    table = pipeline.lake.table("target")
    for mode in ("overwrite", "append"):
        write_deltalake(table.uri, ROWS.to_arrow(), mode=mode)
    table.expire(timedelta(0), force=True)
    with pytest.raises(GapError, match="replaced by another writer"):
        pipeline.run(target)


def test_statistics_from_int96_keep_their_zone():
    parsed = pl.Series([{"numRecords": 1, "minValues": {"at": datetime(2024, 1, 1)}}])
    [text] = spell_parsed_statistics(parsed, pa.schema({"at": pa.timestamp("us", "UTC")}))
    assert json.loads(text)["minValues"] == {"at": "2024-01-01T00:00:00.000Z"}


def test_a_restore_across_column_mappings_is_refused(make_table):
    table = make_table(ROWS, table_properties={"delta.columnMapping.mode": "name"})
    forge_features(table, readers=["columnMapping"], properties={"delta.columnMapping.mode": "none"})
    with untouched(table), pytest.raises(UnsupportedError, match="column mapping 'name'"):
        table.restore(1)


def test_column_mapping_raises_the_reader_version_too(make_table):
    table = make_table(ROWS)
    forge(table, {"protocol": {"minReaderVersion": 1, "minWriterVersion": 6}})
    table.set_properties({"delta.columnMapping.mode": "name"})
    assert protocol(table) == {"minReaderVersion": 2, "minWriterVersion": 6}


def test_a_user_defined_type_outlives_a_change_of_properties(make_table):
    table = make_table(ROWS)
    [metadata] = actions(table, "metaData", 0)
    metadata["schemaString"] = metadata["schemaString"].replace('"long"', '{"type":"udt","sqlType":"long"}')
    forge(table, {"metaData": metadata})
    table.set_properties({"owner": "us"})
    assert actions(table, "metaData")[0]["schemaString"] == metadata["schemaString"]


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.widen_column("n", pl.Int64),
        lambda table: table.drop_column("items.element.b"),
        lambda table: table.rename_column("id", "key"),
        lambda table: table.set_properties({"delta.rowTrackingSuspended": "true"}),
    ],
)
def test_a_change_that_would_stop_spark_is_refused(make_table, change):
    properties = {
        "delta.columnMapping.mode": "name",
        "delta.enableTypeWidening": "true",
        "delta.enableRowTracking": "true",
        "delta.dataSkippingStatsColumns": "id",
        "delta.constraints.both": "n > 0 AND size(items) > 0",
    }
    table = make_table(
        ROWS.with_columns(items=pl.concat_list(pl.struct(a="id", b="id"))), table_properties=properties
    )
    with untouched(table), pytest.raises(InputError):
        change(table)


def test_the_log_outlasts_the_data_files(make_table):
    table = make_table(ROWS)
    table.overwrite(ROWS)
    for version in range(3):
        then = (datetime.now() - timedelta(days=8, hours=-version)).timestamp()
        os.utime(commit_file(table, version), (then, then))
    assert len(table.expire().files_deleted) == 1
    assert commit_file(table, 0).exists()
    assert [entry.version for entry in table.history()] == [2]
    with pytest.raises(VersionNotFoundError, match="2 to 2"):
        table.scan(version=1)


def test_duckdb_loses_partition_values_under_column_mapping(make_table):
    """When it no longer does, the page on other engines must change."""
    table = make_table(ROWS, partition_by="n", table_properties={"delta.columnMapping.mode": "name"})
    assert duckdb_rows(table)["n"].null_count == ROWS.height
    assert_rows(deltalake_rows(table), ROWS)
