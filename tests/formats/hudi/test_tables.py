"""What is particular to Hudi: file groups, query types, the timeline and its maintenance."""

import re
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from hudi import HudiReadOptions

from dagster_lake import (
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
from dagster_lake.formats.hudi.metadata.archive import archive_instants
from tests.checks import assert_others_agree, assert_rows, data_files, hudi_rows, tuples, untouched

NOW = {"older_than": timedelta(0), "force": True}


def rows(ids, v, part="a"):
    return pl.DataFrame({"id": ids, "v": v, "part": part}, {"id": pl.Int64, "v": pl.Int64, "part": pl.String})


def timeline(table):
    return sorted(path.name for path in Path(table.uri, ".hoodie/timeline").iterdir() if path.is_file())


def last_action(table):
    return max(name for name in timeline(table) if "_" in name).rpartition(".")[2]


def meta(table, name):
    return dict(tuples(table.snapshot(meta_columns=True).scan(), "id", f"_hoodie_{name}"))


def groups(table):
    return {id: name.partition("_")[0] for id, name in meta(table, "file_name").items()}


def configure(table, line):
    with Path(table.uri, ".hoodie/hoodie.properties").open("a") as file:
        file.write(f"{line}\n")


@pytest.fixture
def table(make_table, row_updates):
    return make_table(rows(range(10), 0), primary_key="id", partition_by="part", row_updates=row_updates)


def test_the_three_query_types_agree_with_the_hudi_package(table, row_updates):
    first = table.version
    second = table.merge(rows([1, 10], 1)).version
    table.delete("id = 2")
    for version in (first, second, table.version):
        assert_rows(
            hudi_rows(table, HudiReadOptions().with_as_of_timestamp(str(version))), table.scan(version)
        )
    optimized = table.snapshot(read_optimized=True).scan()
    assert_rows(
        hudi_rows(table, HudiReadOptions().with_hudi_option("hoodie.read.use.read_optimized.mode", "true")),
        optimized,
    )
    stale = pl.concat([rows(range(10), 0), rows([10], 1)])
    assert_rows(optimized, stale if row_updates == "merge_on_read" else table.scan())
    assert tuples(table.changes(second).deletes, "id") == [(2,)]
    table.compact()
    assert_rows(table.snapshot(read_optimized=True).scan(), table.scan())


def test_an_instant_passes_through_three_states(table, row_updates):
    version = table.merge(rows([1], 1)).version
    action = "deltacommit" if row_updates == "merge_on_read" else "commit"
    inflight = ".deltacommit.inflight" if row_updates == "merge_on_read" else ".inflight"
    suffixes = {
        name.removeprefix(str(version)).lstrip("_0123456789")
        for name in timeline(table)
        if name.startswith(str(version))
    }
    assert suffixes == {f".{action}.requested", inflight, f".{action}"}


def test_meta_columns_tell_each_rows_key_and_last_commit(table):
    first, second = table.version, table.merge(rows([1], 1)).version
    table.append(rows([10], 0))
    table.compact()
    assert table.schema.names == ["id", "v", "part"]
    assert (meta(table, "commit_time")[0], meta(table, "commit_time")[1]) == (str(first), str(second))
    assert meta(table, "record_key") == {id: str(id) for id in range(11)}
    assert set(meta(table, "partition_path").values()) == {"part=a"}
    assert len(set(meta(table, "commit_seqno").values())) == 11


@pytest.mark.parametrize("key", ["id", None])
def test_updates_stay_in_their_file_group(make_table, row_updates, key):
    table = make_table(rows(range(10), 0), primary_key=key, row_updates=row_updates)
    table.append(rows(range(10, 20), 0))
    before, keys = groups(table), meta(table, "record_key")
    table.merge(rows([1, 11], 1), on="id")
    table.update({"v": 2}, "id IN (2, 12)")
    assert (groups(table), meta(table, "record_key")) == (before, keys)
    assert len(set(before.values())) == 2
    assert_others_agree(table)


def test_a_key_that_a_log_deleted_returns_to_its_file_group(make_table):
    table = make_table(rows(range(200), 0), primary_key="id", partition_by="part")
    before = groups(table)
    table.merge(rows([1], 1, "b"))
    table.delete("id = 2")
    table.merge(rows([1, 2], 2))
    assert groups(table) == before
    table.append(rows([2], 3))
    assert tuples(table.scan().filter(pl.col("v") > 0), "id", "v") == [(1, 2), (2, 2), (2, 3)]
    assert_others_agree(table)


def test_one_of_two_rows_with_a_key_can_be_deleted(make_table):
    table = make_table(pl.concat([rows(range(200), 0), rows([1], 1)]), primary_key="id")
    table.delete("v = 1")
    assert_rows(table.scan(), rows(range(200), 0))
    assert_others_agree(table)


def test_new_rows_join_a_small_file_when_the_table_asks(make_table):
    table = make_table(rows([0], 0), table_properties={"hoodie.parquet.small.file.limit": "100000"})
    since = table.version
    for id in (1, 2):
        table.append(rows([id], 0))
    assert table.snapshot().files()["rows"].to_list() == [3]
    assert tuples(table.changes(since).frame, "id", "_change_type") == [(1, "insert"), (2, "insert")]
    assert_others_agree(table)


def test_each_operation_is_the_action_that_hudi_has_for_it(make_table):
    table = make_table(rows(range(200), 0), primary_key="id", partition_by="part")
    before = groups(table)
    table.merge(rows([1], 1))
    table.compact()
    assert (last_action(table), groups(table)) == ("commit", before)
    assert f"{table.version}.compaction.requested" in timeline(table)
    table.append(rows([200], 0))
    table.compact()
    assert f"{table.version}.clustering.requested" in timeline(table)
    table.overwrite(rows([1], 1), where="part = 'a'")
    assert last_action(table) == "replacecommit"
    table.expire(**NOW)
    assert (last_action(table), len(data_files(table))) == ("clean", 1)
    assert_others_agree(table)


def test_an_overwrite_can_change_the_key_and_the_partitioning(pipeline):
    pipeline.run(lake_asset(name="out", primary_key="id", partition_by="part")(lambda: rows([1, 2], [3, 4])))
    table = pipeline.lake.table("out")
    first = table.version
    pipeline.run(lake_asset(name="out", primary_key="v", partition_by="id")(lambda: rows([1, 2], [3, 4])))
    assert (meta(table, "record_key")[1], meta(table, "partition_path")[1]) == ("3", "id=1")
    assert_others_agree(table)
    assert tuples(table.scan(first).filter(id=1, part="a")) == [(1, 3, "a")]
    table.restore(first)
    assert (table.primary_key, table.merge(rows([1], 9)).rows_updated) == (["id"], 1)
    assert_others_agree(table)


def test_archiving_keeps_the_timeline_short_and_the_table_whole(make_table):
    properties = {"hoodie.keep.min.commits": "2", "hoodie.keep.max.commits": "2"}
    table = make_table(rows(range(200), 0), primary_key="id", table_properties=properties)
    table.merge(rows([0], 9), sequence_by="v", delete_when="v = 9")
    for step in range(1, 12):
        table.merge(rows([step], step))
        table.expire(**NOW)
    assert len(timeline(table)) == 9  # Two commits, and the clean that followed the folding of the logs.
    assert 0 < len(list(Path(table.uri, ".hoodie/timeline/history").glob("*.parquet"))) <= 5
    expected = table.scan().collect()
    assert_others_agree(table)
    shutil.rmtree(Path(table.uri, "_lake/checkpoints"))
    assert not open_table(table.uri).merge(rows([0], 8), sequence_by="v").committed
    shutil.rmtree(Path(table.uri, ".hoodie/timeline/history"))
    assert_rows(open_table(table.uri).scan(), expected)


def test_a_cleaned_version_is_an_error_without_our_floor_too(table):
    first = table.version
    table.merge(rows([1], 1))
    table.compact()
    table.expire(**NOW)
    shutil.rmtree(Path(table.uri, "_lake"))
    with pytest.raises(VersionNotFoundError, match=f"cleaned. Versions {table.version} to"):
        table.scan(first)
    with pytest.raises(GapError, match="cleaned"):
        table.changes(first)


def test_changes_follow_the_order_of_completion(make_table):
    table = make_table(rows([0], 0))
    slow, fast = (table.append(rows([id], 0)).version for id in (1, 2))
    [done] = Path(table.uri, ".hoodie/timeline").glob(f"{slow}_*")
    done.rename(done.with_name(f"{slow}_29990101000000000.commit"))
    table = open_table(table.uri)
    assert (table.version, tuples(table.scan(fast), "id")) == (slow, [(0,), (2,)])
    assert tuples(table.changes(fast).upserts, "id") == [(1,)]


@pytest.mark.parametrize("keep", [0, 10, -1])
def test_a_log_file_that_is_cut_short_is_an_error(make_table, keep):
    table = make_table(rows(range(200), 0), primary_key="id")
    table.merge(rows([1], 1))
    [log] = Path(table.uri).glob(".*.log.*")
    log.write_bytes(log.read_bytes()[:keep])
    with pytest.raises(DamagedTableError, match=log.name):
        table.scan().collect()


def test_the_metadata_table_is_dropped_when_the_user_says_so(make_table):
    table = make_table(rows([0], 0), primary_key="id")
    configure(table, "hoodie.table.metadata.partitions=files")
    Path(table.uri, ".hoodie/metadata/files").mkdir(parents=True)
    Path(table.uri, ".hoodie/metadata/files/a.hfile").touch()
    table.set_properties({"hoodie.metadata.enable": "false"})
    assert not Path(table.uri, ".hoodie/metadata").exists()
    assert "hoodie.table.metadata.partitions=\n" in Path(table.uri, ".hoodie/hoodie.properties").read_text()
    table.append(rows([1], 0))

    configure(table, "hoodie.table.metadata.partitions=files")  # Spark has been told to build another.
    for upkeep in (table.remove_orphans, lambda: table.expire(timedelta(0), force=True)):
        with untouched(table), pytest.raises(UnsupportedError, match="metadata table"):
            upkeep()
    table.append(rows([2], 0))
    assert table.remove_orphans() == []
    assert tuples(table.scan(), "id") == [(0,), (1,), (2,)]

    config = Path(table.uri, ".hoodie/hoodie.properties")
    ours = config.read_text()
    for handed_over in ("", "hoodie.metadata.enable=true\n"):
        config.write_text(ours.replace("hoodie.metadata.enable=false\n", handed_over))
        configure(table, "hoodie.table.metadata.partitions=files")
        with untouched(table), pytest.raises(UnsupportedError, match="metadata table"):
            table.append(rows([3], 0))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hoodie.table.metadata.partitions=files", "metadata table.*hoodie.metadata.enable=false"),
        ("hoodie.table.version=8", "version 8.*Upgrade"),
        ("hoodie.table.cdc.enabled=true", "cdc"),
        ("hoodie.populate.meta.fields=false", "meta.fields"),
        ("hoodie.table.keygenerator.type=CUSTOM", "custom key generator"),
    ],
)
def test_a_table_that_we_would_harm_is_read_and_not_written(make_table, line, message):
    table = make_table(rows([0], 0), primary_key="id")
    configure(table, line)
    assert tuples(table.scan(), "id") == [(0,)]
    for write in (lambda: table.append(rows([1], 0)), table.compact, table.expire, table.remove_orphans):
        with untouched(table), pytest.raises(UnsupportedError, match=message):
            write()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda table: table.rename_column("v", "w"), UnsupportedError, "'v' cannot be renamed or dropped"),
        (lambda table: table.drop_column("v"), UnsupportedError, "'v' cannot be renamed or dropped"),
        (lambda table: table.set_layout("part"), UnsupportedError, "partition_by"),
        (lambda table: table.merge(rows([1], 0).with_columns(id=None)), InputError, "never null"),
        (lambda table: table.add_constraint("c", "v > 0"), UnsupportedError, "no constraints"),
        (lambda table: table.create_tag("t"), UnsupportedError, "no tags"),
        (lambda table: table.add_columns({"_hoodie_x": pl.Int64}), SchemaError, "Hudi's own"),
        (lambda table: table.add_columns({"t": pl.Time}), UnsupportedError, "'t' is time"),
        (
            lambda table: table.set_properties({"hoodie.table.ordering.fields": "v"}),
            UnsupportedError,
            "fixed",
        ),
        (
            lambda table: table.set_properties({"hoodie.parquet.small.file.limit": "x"}),
            InputError,
            "whole number",
        ),
    ],
)
def test_what_hudi_cannot_do_is_refused(make_table, change, kind, message):
    table = make_table(rows([0], 0), primary_key="id")
    with untouched(table), pytest.raises(kind, match=message):
        change(table)


def test_a_key_that_hudi_cannot_spell_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="'x' is float64"):
        create_table(tmp_path, {"x": pl.Float64}, "hudi", "x")
    assert not list(tmp_path.iterdir())


def test_under_event_time_ordering_a_merge_still_replaces_its_row(make_table):
    properties = {"hoodie.table.ordering.fields": "v"}
    table = make_table(rows(range(200), 5), primary_key="id", table_properties=properties)
    table.merge(rows([1], 6))
    assert table.snapshot().files()["dead_rows"].to_list() == [1]
    table.delete("id = 3")
    table.merge(rows([2, 3], 4))
    assert tuples(table.scan().filter(pl.col("v") != 5), "id", "v") == [(1, 6), (2, 4), (3, 4)]
    assert_others_agree(table)


def test_a_commit_that_turns_up_late_is_read_and_kept(make_table):
    table = make_table(rows([0], 0))
    late = table.append(rows([1], 0)).version
    hidden = {path: path.read_bytes() for path in Path(table.uri, ".hoodie/timeline").glob(f"{late}*")}
    for path in hidden:
        path.unlink()
    table = open_table(table.uri)
    for id in range(2, 14):
        table.append(rows([id], 0))
    assert list(Path(table.uri, "_lake/checkpoints").iterdir())
    for path, content in hidden.items():
        path.write_bytes(content)
    table.expire(**NOW)
    for handle in (table, open_table(table.uri)):
        assert_rows(handle.scan(), rows(range(14), 0))


def test_a_hole_in_the_active_timeline_is_filled_from_the_archive(make_table):
    table = make_table(rows([0], 0))
    table.overwrite(rows([1], 0))
    table.append(rows([2], 0))
    found = table._handle.format._history.timeline()
    archive_instants(found.store, found.config, found.commits[2:3], trims=False)
    table = open_table(table.uri)
    assert table.remove_orphans(**NOW) == []
    assert tuples(table.scan(), "id") == [(1,), (2,)]


def test_without_a_timeline_no_file_is_an_orphan(make_table):
    table = make_table(rows([0], 0))
    shutil.rmtree(Path(table.uri, ".hoodie/timeline"))
    assert open_table(table.uri).remove_orphans(**NOW) == []


def test_a_file_of_no_instant_goes_before_archiving_could_pass_it(make_table):
    table = make_table(rows([0], 0))
    [real] = data_files(table)
    stray = Path(table.uri, real.name.replace(str(table.version), str(table.version + 1)))
    shutil.copy(Path(table.uri, real), stray)
    table.append(rows([1], 0))
    assert table.expire(**NOW).files_deleted == [stray.name]


def test_a_table_in_local_time_keeps_its_writers_zone(make_table):
    table = make_table(rows([0], 0))
    configure(table, "hoodie.table.timeline.timezone=LOCAL")
    for path in Path(table.uri, ".hoodie/timeline").iterdir():
        digits = re.sub(
            r"\d{17}", lambda found: f"{moment(found[0]) - timedelta(hours=8):%Y%m%d%H%M%S%f}"[:17], path.name
        )
        path.rename(path.with_name(digits))
    table = open_table(table.uri)
    lag = datetime.now(UTC) - moment(table.set_properties({"owner": "us"}).version)
    assert round(lag / timedelta(hours=1)) == 8
    assert datetime.now(UTC) - table.history()[0].timestamp < timedelta(hours=1)


def moment(instant):
    return datetime.strptime(str(instant), "%Y%m%d%H%M%S%f").replace(tzinfo=UTC)


def test_logs_of_overlapping_commits_apply_in_the_order_of_their_instants(make_table):
    table = make_table(rows(range(200), 0), primary_key="id")
    slow, _ = (table.merge(rows([1], v)).version for v in (1, 2))
    [done] = Path(table.uri, ".hoodie/timeline").glob(f"{slow}_*")
    done.rename(done.with_name(f"{slow}_29990101000000000.deltacommit"))
    assert tuples(open_table(table.uri).scan().filter(id=1), "v") == [(2,)]


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_the_tail_of_a_timeline_that_is_all_ours_is_listed(make_table, monkeypatch, is_shared):
    monkeypatch.setattr("dagster_lake.formats.hudi.metadata.timeline._TAIL_AGE", timedelta(0))
    table = make_table(rows([0], 0))
    first = table.version
    if is_shared:
        path = next(Path(table.uri, ".hoodie/timeline").glob(f"{first}_*"))
        path.write_bytes(path.read_bytes().replace(b"dagster_lake.commit", b"another_tool.commit"))
    for id in range(1, 32):
        open_table(table.uri).append(rows([id], 0))
    table = open_table(table.uri)
    assert bool(table._handle.format._history.timeline().start) != is_shared
    assert_rows(table.scan(version=first), rows([0], 0))
    assert_rows(table.changes(first).upserts, rows(range(1, 32), 0))
    table.expire(**NOW)
    assert_rows(open_table(table.uri).scan(), rows(range(32), 0))


def test_logs_that_pile_up_on_a_small_file_are_folded_into_it(make_table):
    table = make_table(rows(range(1000), 0), primary_key="id")
    since, counts = table.version, []
    for id in range(14):
        table.merge(rows([id], 1))
        counts += [len(group.logs) for group in table._handle.head().groups]
    assert counts == [1, 2, 3, 4, 5, 6, 0] * 2
    changed = tuples(table.changes(since).frame, "id", "v")
    assert changed == sorted(((id, v) for id in range(14) for v in (0, 1)), key=repr)
    assert_others_agree(table)
