"""A run reads and writes exactly its partitions."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from threading import Barrier
from zoneinfo import ZoneInfo

import dagster as dg
import polars as pl
import pytest

from dagster_lake import Changes, ConstraintError, GapError, InputError, Snapshot, lake_asset, lake_view
from dagster_lake.orchestration.config.partitions import Partitioning
from dagster_lake.orchestration.execution import reporting
from tests.checks import assert_others_agree, data_files_read, tuples
from tests.orchestration.harness import Pipeline

NEW_YORK = ZoneInfo("America/New_York")
DAYS = dg.DailyPartitionsDefinition("2024-01-01", "2024-02-01", timezone=NEW_YORK.key)
HOURS = dg.HourlyPartitionsDefinition("2024-01-01-00:00", "2024-12-01-00:00", timezone=NEW_YORK.key)
LETTERS = dg.StaticPartitionsDefinition(list("abcdefgh"))
BY_LETTER = {"partitions_def": LETTERS, "partition_expr": "part"}


def rows(*values):
    return pl.DataFrame(values, {"id": pl.Int64, "part": pl.String, "v": pl.Int64}, orient="row")


def by_partition(name, frames, **options):
    return lake_asset(name=name, **options)(
        lambda context: pl.concat(frames(key) for key in context.partition_keys)
    )


@pytest.mark.parametrize(
    "value",
    [
        lambda day: f"2024-01-0{day}",
        lambda day: date(2024, 1, day),
        lambda day: datetime(2024, 1, day, 23, 30),
        lambda day: datetime(2024, 1, day, 23, 30, tzinfo=NEW_YORK),
    ],
    ids=["string", "date", "zoneless", "zoned"],
)
@pytest.mark.below_dagster
def test_a_run_replaces_only_its_day(pipeline, value):
    runs = iter(range(9))
    asset = by_partition(
        "out",
        lambda key: pl.DataFrame({"at": [value(int(key[-1]))], "run": next(runs)}),
        partitions_def=DAYS,
        partition_expr="at",
    )
    pipeline.run(asset, partition=("2024-01-01", "2024-01-03"))
    told = pipeline.run(asset, partition="2024-01-02")["out"]
    assert (told["rows_inserted"], told["rows_deleted"]) == (1, 1)
    assert pipeline.rows("out", "run") == [(0,), (2,), (3,)]


def test_the_night_that_the_clocks_go_back_has_two_hours(pipeline):
    def frame(key):
        return pl.DataFrame({"at": [HOURS.time_window_for_partition_key(key).start.astimezone(UTC)]})

    asset = by_partition("out", frame, partitions_def=HOURS, partition_expr="at")
    keys = [key for key in HOURS.get_partition_keys() if key.startswith("2024-11-03-01")]
    for key in keys:
        pipeline.run(asset, partition=key)
    assert [at.hour for (at,) in pipeline.rows("out")] == [5, 6]
    for key in keys:
        with pytest.raises(InputError, match="comes twice"):
            Partitioning.of(HOURS, "at").scope([key]).build([key], pl.Schema({"at": pl.Datetime("us")}))


@pytest.mark.parametrize(
    "definition",
    [
        HOURS,
        dg.DailyPartitionsDefinition("2024-01-01", "2024-12-01", timezone="Asia/Kolkata", hour_offset=6),
        dg.DailyPartitionsDefinition("20240101", "20241201", fmt="%Y%m%d", timezone="America/Havana"),
        dg.WeeklyPartitionsDefinition("2024-01-01", "2024-12-01"),
        dg.MonthlyPartitionsDefinition("2024-01", "2024-12", fmt="%Y-%m"),
    ],
)
def test_a_rows_key_is_the_one_partition_whose_condition_it_meets(definition):
    at = pl.datetime_range(datetime(2024, 11, 2), datetime(2024, 11, 4), "50m", time_zone="UTC", eager=True)
    columns = [at]
    if definition is not HOURS:
        text = at.dt.strftime(definition.fmt)
        columns += [
            at.dt.date(),
            at.dt.replace_time_zone(None),
            text.cast(pl.Int64) if text[0].isdigit() else text,
        ]
    partitioning = Partitioning.of(definition, "at")
    for values in columns:
        frame = values.to_frame("at")
        if "Havana" in definition.timezone and values.dtype == pl.Datetime("us"):
            continue  # Its midnight comes twice.
        keys = partitioning.keys_of(frame)
        for key in keys.unique():
            assert (
                frame.select(partitioning.scope([key]).build([key], frame.schema))
                .to_series()
                .equals(keys == key)
            )


@pytest.mark.parametrize(
    ("definition", "key", "kind", "message"),
    [
        (dg.StaticPartitionsDefinition(["01"]), "01", pl.Int64, "'01' is not how a value"),
        (LETTERS, "a", pl.Date, "'a' is not how a value"),
        (HOURS, "2024-01-01-23:00", pl.Date, "this short"),
    ],
)
def test_a_column_that_cannot_tell_partitions_apart_is_refused(definition, key, kind, message):
    with pytest.raises(InputError, match=message):
        Partitioning.of(definition, "x").scope([key]).build([key], pl.Schema({"x": kind}))


def test_dynamic_partitions_over_an_integer_column(pipeline):
    numbers = dg.DynamicPartitionsDefinition(name="numbers")
    pipeline.instance.add_dynamic_partitions("numbers", ["1", "10"])
    sizes = iter([0, 2, 2, 1])
    asset = by_partition(
        "out",
        lambda key: pl.DataFrame({"n": int(key), "v": range(next(sizes))}, {"n": pl.Int32, "v": pl.Int64}),
        partitions_def=numbers,
        partition_expr="n",
    )
    assert pipeline.run(asset, partition="1")["out"]["row_count"] == 0
    assert pipeline.lake.table("out").scan().collect_schema() == {"n": pl.Int32, "v": pl.Int64}
    for key in ("1", "10", "1"):
        pipeline.run(asset, partition=key)
    assert pipeline.rows("out") == [(1, 0), (10, 0), (10, 1)]
    assert pipeline.lake.table("out").partition_by == ["n"]
    assert_others_agree(pipeline.lake.table("out"))


def test_two_dimensions_are_read_as_exactly_their_keys(pipeline):
    grid = dg.MultiPartitionsDefinition(
        {"letter": LETTERS, "number": dg.StaticPartitionsDefinition(["1", "2"])}
    )
    options = {"partitions_def": grid, "partition_expr": {"letter": "part", "number": "id"}}
    cells = by_partition("cells", lambda key: rows((int(key[2]), key[0], 0)), **options)
    for key in ("a|1", "a|2", "b|2", "a|1"):
        pipeline.run(cells, partition=key)
    mapping = dg.SpecificPartitionsPartitionMapping(["a|1", "b|2"])
    both = lake_asset(name="both", ins={"cells": dg.AssetIn(partition_mapping=mapping)})(lambda cells: cells)
    pipeline.run(cells, both, select=[both])
    assert (len(pipeline.rows("cells")), pipeline.rows("both")) == (3, [(1, "a", 0), (2, "b", 0)])


@pytest.mark.parametrize("mode", ["overwrite", "append", "merge"])
@pytest.mark.parametrize("stray", ["b", None])
@pytest.mark.below_dagster
def test_a_row_outside_the_partition_is_an_error(pipeline, mode, stray):
    asset = lake_asset(name="out", mode=mode, primary_key="id", **BY_LETTER)(
        lambda: rows((1, "a", 0), (2, stray, 0))
    )
    with pytest.raises(ConstraintError, match=f"'part': {stray!r}.* partitions, 'a'"):
        pipeline.run(asset, partition="a")
    assert not pipeline.rows("out")


def test_without_partition_expr_nothing_is_read_or_written(pipeline):
    with pytest.raises(InputError, match="partition_expr"):
        lake_asset(name="out", partitions_def=LETTERS)(lambda: None)
    plain = dg.asset(name="plain", partitions_def=LETTERS)(lambda: rows((1, "a", 0)))
    with pytest.raises(InputError, match="partition_expr"):
        pipeline.run(plain, partition="a")
    pipeline.source("plain", rows((1, "a", 0)))
    pipeline._sources.clear()
    reader = lake_asset(name="reader", **BY_LETTER)(lambda plain: plain)
    with pytest.raises(InputError, match="partition_expr"):
        pipeline.run(plain, reader, select=[reader], partition="a")


def test_mappings_choose_what_is_read(pipeline):
    earlier = dg.AssetIn(
        "total", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
    )
    hourly = by_partition(
        "hourly",
        lambda key: pl.DataFrame({"at": [HOURS.time_window_for_partition_key(key).start]}),
        partitions_def=HOURS,
        partition_expr="at",
    )

    @lake_asset(partitions_def=DAYS, partition_expr="day", ins={"before": earlier})
    def total(context, hourly: Snapshot, before: pl.DataFrame | None):
        so_far = 0 if before is None else before["hours"].item()
        return hourly.scan().select(day=pl.lit(context.partition_key), hours=pl.len().cast(pl.Int64) + so_far)

    pipeline.run(hourly, partition=("2024-01-01-20:00", "2024-01-02-01:00"))
    for day in ("2024-01-01", "2024-01-02"):
        pipeline.run(hourly, total, select=[total], partition=day)
    assert pipeline.rows("total") == [("2024-01-01", 4), ("2024-01-02", 6)]
    definitions = dg.Definitions([hourly, total], resources=pipeline.resources)
    assert (
        definitions.load_asset_value("total", python_type=pl.DataFrame, partition_key="2024-01-02").height
        == 1
    )


def follower(**options):
    ins = {"source": dg.AssetIn(metadata={"partition_expr": "part"})}

    @lake_asset(ins=ins, **BY_LETTER, **options)
    def out(source: Changes):
        return source.upserts if options["mode"] == "append" else source.frame

    return out


def test_cursors_and_data_versions_are_per_partition(pipeline):
    source, out = (
        pipeline.source("source", rows((1, "a", 0), (2, "b", 0), (3, "c", 0))),
        follower(mode="append"),
    )
    first = {key: pipeline.run(out, partition=key)["out"] for key in "ab"}
    source.append(rows((4, "a", 0)))
    second = {key: pipeline.run(out, partition=key)["out"] for key in "ab"}
    assert [first[key]["data_version"] != second[key]["data_version"] for key in "ab"] == [True, False]
    with data_files_read() as read:
        assert pipeline.run(out, partition="b")["out"]["refresh"] == "unchanged"
    assert not read
    source.append(rows((5, "a", 0), (6, "b", 0)))
    pipeline.run(out, partition="a")
    assert pipeline.run(out, partition=("a", "d"))["out"]["rows_inserted"] == 2
    assert pipeline.rows("out") == tuples(source.scan())
    pipeline.lake.table("out").update({"v": 9}, "id > 0")
    pipeline.run(out, partition="b", full_refresh="true")
    assert pipeline.rows("out", "part", "v") == [*[("a", 9)] * 3, *[("b", 0)] * 2, ("c", 9)]


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.below_dagster
def test_a_key_that_moves_outlives_the_delete_in_its_old_partition(pipeline, order):
    source, out = (
        pipeline.source("source", rows((1, "a", 0), (2, "b", 0)), primary_key="id"),
        follower(mode="merge", primary_key="id"),
    )
    pipeline.run(out, partition=("a", "b"))
    source.merge(rows((1, "b", 1)))
    for key in order:
        pipeline.run(out, partition=key)
    assert pipeline.rows("out") == [(1, "b", 1), (2, "b", 0)]
    pipeline.lake.table("out").append(rows((7, "b", 0), (8, "c", 0)))
    pipeline.run(out, partition="b", full_refresh="true")
    assert pipeline.rows("out") == [(1, "b", 1), (2, "b", 0), (8, "c", 0)]


@pytest.mark.below_dagster
def test_rebuilding_one_partition_does_not_hide_a_gap_in_another(pipeline):
    pipeline.source("source", rows((1, "a", 0), (2, "b", 0)))
    out = follower(mode="append")
    pipeline.run(out, partition=("a", "b"))
    pipeline.lake.table("out").overwrite(rows((8, "a", 0), (9, "b", 0)))
    pipeline.run(out, partition="a", full_refresh="true")
    with pytest.raises(GapError, match="no cursor"):
        pipeline.run(out, partition="b")


@pytest.mark.below_dagster
def test_partitions_with_different_cursors_cannot_share_an_undivided_input(pipeline):
    pipeline.source("source", rows((1, "a", 0)))

    @lake_asset(mode="append", **BY_LETTER)
    def out(context, source: Changes):
        return source.upserts.filter(pl.col("part").is_in(context.partition_keys))

    pipeline.run(out, partition="a")
    with pytest.raises(InputError, match="one by one"):
        pipeline.run(out, partition=("a", "b"))


def test_views_of_partitions_and_over_them(pipeline):
    source = pipeline.source("source", rows((1, "a", 1), (2, "b", 2)))
    ins = {"source": dg.AssetIn(metadata={"partition_expr": "part"})}
    sums = lake_view(name="sums", ins=ins, **BY_LETTER)(
        lambda source: source.group_by("part").agg(pl.sum("v"))
    )
    total = lake_view(name="total")(lambda sums: sums.group_by(is_odd=pl.col("v") % 2).len())
    pipeline.run(sums, partition=("a", "b"))
    pipeline.run(sums, total, select=[total])
    kinds = []
    for id, key in enumerate("aab", start=3):
        source.append(rows((id, key, 10)))
        kinds.append(pipeline.run(sums, partition=key)["sums"]["refresh"])
    assert (kinds, pipeline.rows("sums")) == (["full", "incremental", "full"], [("a", 21), ("b", 12)])
    assert pipeline.run(sums, total, select=[total])["total"]["refresh"] == "incremental"
    pipeline.lake.table("sums").update({"v": 0}, "v > 0")
    for key in "ab":
        pipeline.run(sums, partition=key)
    assert pipeline.rows("sums") == [("a", 21), ("b", 12)]


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_eight_partitions_at_once_all_land(pipeline, format, mode):
    source, ready = (
        pipeline.source("source", rows(*((n, key, 0) for n, key in enumerate("abcdefgh")))),
        Barrier(8),
    )

    def compute(source):
        frame = (source.upserts if mode == "append" else source).collect()
        ready.wait(120)
        return frame

    compute.__annotations__["source"] = Changes if mode == "append" else pl.LazyFrame
    ins = {"source": dg.AssetIn(metadata={"partition_expr": "part"})}
    out = lake_asset(name="out", mode=mode, ins=ins, **BY_LETTER)(compute)
    workers = [Pipeline(pipeline.lake.root, format) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda worker, key: worker.run(out, dg.AssetSpec("source"), select=[out], partition=key),
                workers,
                "abcdefgh",
            )
        )
    assert pipeline.rows("out") == tuples(source.scan())


def test_a_retry_finds_its_commit_behind_other_partitions(pipeline, monkeypatch):
    real, failures = reporting.write_metadata, [RuntimeError("after the commit")]
    retry = dg.RetryPolicy(max_retries=1)
    out = by_partition("out", lambda key: rows((1, key, 0)), mode="append", retry_policy=retry, **BY_LETTER)

    def write_metadata(*arguments):
        if failures:
            failure = failures.pop()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(
                    Pipeline(pipeline.lake.root, pipeline.lake.format).run, out, partition="b"
                ).result()
            pipeline.lake.table("out").expire(timedelta(0), force=True)
            raise failure
        return real(*arguments)

    monkeypatch.setattr(reporting, "write_metadata", write_metadata)
    pipeline.run(out, partition="a")
    assert pipeline.rows("out", "part") == [("a",), ("b",)]


@pytest.mark.below_dagster
def test_a_key_that_leaves_a_partition_and_returns_is_kept(pipeline, row_updates):
    source = pipeline.source(
        "source", rows((1, "a", 0), (2, "a", 0), (3, "a", 0)), primary_key="id", row_updates=row_updates
    )
    out = follower(mode="merge", primary_key="id")
    pipeline.run(out, partition="a")
    source.merge(rows((1, "b", 0)))
    pipeline.run(out, partition="b")
    source.merge(rows((1, "a", 0)))
    assert pipeline.run(out, partition="a")["out"]["rows_updated"] == 1
    pipeline.run(out, partition="b")
    assert pipeline.rows("out") == tuples(source.scan())


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.below_dagster
def test_a_delete_event_reaches_its_key_in_another_partition(pipeline, order):
    events = {"a": rows((1, "a", 1), (2, "a", 1)), "b": rows((1, "b", 9))}
    out = by_partition(
        "out", events.get, mode="merge", primary_key="id", sequence_by="v", delete_when="v = 9", **BY_LETTER
    )
    for key in order:
        pipeline.run(out, partition=key)
    assert pipeline.rows("out") == [(2, "a", 1)]


@pytest.mark.below_dagster
def test_a_key_that_comes_to_mean_another_window_is_a_gap(pipeline):
    pipeline.source("source", pl.DataFrame({"day": [date(2024, 1, 1), date(2024, 1, 2)]}))

    def out(definition):
        @lake_asset(
            name="out",
            mode="append",
            partitions_def=definition,
            partition_expr="day",
            ins={"source": dg.AssetIn(metadata={"partition_expr": "day"})},
        )
        def copy(source: Changes):
            return source.upserts

        return copy

    pipeline.run(out(DAYS), partition="2024-01-01")
    with pytest.raises(GapError, match="not what they were"):
        pipeline.run(out(dg.MonthlyPartitionsDefinition("2024-01-01")), partition="2024-01-01")


def test_a_narrow_mapping_stays_narrow_when_it_covers_every_key(pipeline):
    parts = dg.DynamicPartitionsDefinition(name="parts")
    pipeline.instance.add_dynamic_partitions("parts", ["a", "b"])
    upstream = by_partition(
        "upstream", lambda key: rows((1, key, 0)), partitions_def=parts, partition_expr="part"
    )
    for key in "ab":
        pipeline.run(upstream, partition=key)
    pipeline.instance.delete_dynamic_partition("parts", "b")
    view = lake_view(name="view", ins={"upstream": dg.AssetIn(partition_mapping=dg.LastPartitionMapping())})(
        lambda upstream: upstream
    )
    pipeline.run(upstream, view, select=[view])
    assert pipeline.rows("view", "part") == [("a",)]
