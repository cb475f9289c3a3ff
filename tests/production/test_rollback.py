"""A bad load is undone in every table, and the next run goes on from there."""

import json
import random
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from click.testing import CliRunner

from dagster_lake import (
    Changes,
    ConflictError,
    ConstraintError,
    Expect,
    GapError,
    InputError,
    LakeIOManager,
    TableNotFoundError,
    VersionNotFoundError,
    build_ingest_asset,
    build_maintenance_defs,
    build_mirror_asset,
    lake_asset,
    lake_view,
)
from dagster_lake.cli.main import main
from dagster_lake.rollback import execution
from dagster_lake.table.write.quarantine import Quarantine
from tests.checks import assert_others_agree, files_of
from tests.orchestration.execution.retry_jobs import lake
from tests.orchestration.harness import QUIET
from tests.parts import IS_THOROUGH
from tests.state.machine import PROPERTIES

pytestmark = pytest.mark.below_dagster
NOW = {"older_than": timedelta(0), "force": True}
CDC = {"primary_key": "id", "sequence_by": "at", "delete_when": "op = 'D'"}
NAMES = ["events", "orders", "history", "totals", "copy"]


def pause():
    """A time that is clearly between two commits."""
    time.sleep(0.05)
    moment = datetime.now(UTC)
    time.sleep(0.05)
    return moment


class Shop:
    """Events are appended, merged, kept as a history, added up, and copied by their net changes."""

    def __init__(self, pipeline, **options):
        self.pipeline, self.lake, self.batch = pipeline, pipeline.lake, []
        appends = {"events": dg.AssetIn(metadata={"changes": "appends"})}

        @lake_asset(mode="append", schema_mode="merge")
        def events():
            return pl.DataFrame(self.batch, {"id": int, "at": int, "op": str, "amount": int}, orient="row")

        positive = Expect("positive", "amount > 0", on_violation="quarantine")

        @lake_asset(mode="merge", ins=appends, expect=[positive], **CDC, **options)
        def orders(events: Changes):
            return events.upserts

        @lake_asset(mode="scd2", **CDC)
        def history(events: Changes):
            return events.upserts

        @lake_view
        def totals(orders):
            return orders.group_by(odd=pl.col("id") % 2).agg(pl.col("amount").sum(), top=pl.max("amount"))

        @lake_asset(mode="merge", primary_key="id")
        def copy(orders: Changes):
            gone = orders.deletes.with_columns(_change_type=pl.lit("delete"))
            return pl.concat([orders.upserts.with_columns(_change_type=pl.lit("insert")), gone])

        self.assets = [events, orders, history, totals, copy]

    def tick(self, *batch, only=None):
        """The id of its first commit's run."""
        self.batch = list(batch)
        self.told = self.pipeline.run(*self.assets, select=only and [self.assets[at] for at in only])
        return self.lake.table("events").history()[0].run_id

    def rows(self):
        found = {name: self.pipeline.rows(name) for name in NAMES}
        return found | {"quarantine": self.pipeline.rows("orders_quarantine", "id", "at") or []}

    def versions(self):
        return [self.lake.table(name).version for name in NAMES]

    def refreshes(self):
        return {self.told[name]["refresh"] for name in NAMES[1:]}


GOOD = [(1, 1, "U", 10), (2, 1, "U", 20), (3, 1, "U", -1), (4, 5, "D", 1)]
BAD = [(1, 90, "U", 999), (2, 90, "D", 1), (5, 90, "U", -5), (6, 90, "U", 6)]
LATER = [(1, 2, "U", 11), (2, 2, "U", 21), (4, 2, "U", 40), (7, 2, "U", -7)]


@pytest.fixture
def shop(pipeline):
    return Shop(pipeline)


@pytest.fixture
def twin(pipeline, tmp_path, format):
    """It never has a bad load."""
    return Shop(type(pipeline)(tmp_path / "twin", format, pipeline.instance))


def test_all_goes_back_and_on_as_if_the_run_had_never_been(pipeline, twin, row_updates):
    shop = Shop(pipeline, row_updates=row_updates)
    shop.tick(*GOOD)
    good, bad_run = shop.rows(), shop.tick(*BAD)
    shop.lake.table("orders").compact(purge=True)
    bad, versions = shop.rows(), shop.versions()
    plan = shop.lake.rollback(shop.assets, before_run=bad_run, dry_run=True)
    assert shop.versions() == versions
    counts = {each.table: (each.rows_before, each.rows_after) for each in plan.tables}
    assert (counts["events"], counts["orders_quarantine"], plan.left_out) == ((8, 4), (2, 1), [])

    result = shop.lake.rollback(shop.assets, before_run=bad_run)
    assert shop.rows() == good
    versions = shop.versions()
    assert not any(each.is_changed for each in shop.lake.rollback(NAMES, before_run=bad_run).tables)
    assert shop.versions() == versions
    undoing = shop.lake.rollback(NAMES, before_run=result.run_id)
    assert shop.rows() == bad
    shop.lake.rollback(NAMES, before_run=undoing.run_id)

    for name in NAMES:
        shop.lake.table(name).expire(**NOW)
    shop.tick(*LATER)
    for batch in (GOOD, LATER):
        twin.tick(*batch)
    assert (shop.rows(), shop.refreshes()) == (twin.rows(), {"incremental"})
    assert_others_agree(shop.lake.table("orders"))


def test_tables_that_are_restored_by_hand_go_on(shop, twin):
    shop.tick(*GOOD)
    versions = shop.versions()
    shop.lake.table("events").compact()
    shop.tick(*BAD[:2])
    for name, version in zip(NAMES, versions, strict=True):
        shop.lake.table(name).restore(version)
    shop.tick(*LATER)
    for batch in (GOOD, LATER):
        twin.tick(*batch)
    assert (shop.rows(), shop.refreshes()) == (twin.rows(), {"incremental"})


@pytest.mark.parametrize("seed", range(8 if IS_THOROUGH else 1))
def test_consumers_that_lag_end_as_if_the_bad_runs_had_never_been(pipeline, twin, seed, row_updates):
    dice, shop = random.Random(f"{seed} {row_updates}"), Shop(pipeline, row_updates=row_updates)
    times = iter(dice.sample(range(1000), 1000))

    def tick():
        batch = [
            (id, next(times), dice.choice("UUUD"), dice.randrange(1, 9)) for id in dice.sample(range(6), 4)
        ]
        run = shop.tick(*batch, only=[0, *(at for at in range(1, 5) if dice.random() < 0.6)])
        if dice.random() < 0.3:
            shop.lake.table(dice.choice(NAMES[:2])).compact()
        return batch, run

    shop.tick(*(kept := GOOD[:2]))
    for _ in range(4 if IS_THOROUGH else 2):
        kept = [*kept, *tick()[0]]
        (_, run), *_ = [tick() for _ in range(dice.randint(1, 2))]
        shop.lake.rollback(shop.assets, before_run=run)
    kept += tick()[0]
    shop.tick()
    assert "full" not in shop.refreshes()
    twin.tick(*kept)
    assert {**shop.rows(), "history": None} == {**twin.rows(), "history": None}
    assert pipeline.rows("history", "id", "valid_from", "valid_to") == twin.pipeline.rows(
        "history", "id", "valid_from", "valid_to"
    )


def test_a_time_is_a_point_too(shop):
    shop.tick(*GOOD)
    good, moment = shop.rows(), pause()
    shop.tick(*BAD)
    with pytest.raises(InputError, match="None of the tables existed"):
        shop.lake.rollback(NAMES, to="2001-01-01")
    shop.lake.rollback(NAMES, to=moment)
    assert shop.rows() == good


def test_a_consumer_whose_clock_is_behind_goes_back_by_its_cursor(shop, monkeypatch):
    shop.tick(*GOOD)
    good, run = shop.rows(), shop.tick(*BAD, only=[0])
    shop.tick(only=[1, 2, 3, 4])
    monkeypatch.setattr("dagster_lake.rollback.point.Course.commits_after", lambda *_: 0)
    shop.lake.rollback(NAMES, before_run=run)
    assert shop.rows() == good


def test_tables_that_the_run_created_are_emptied(shop, twin):
    shop.lake.rollback(shop.assets, before_run=shop.tick(*BAD))
    assert not any(shop.rows().values())
    for each in (shop, twin):
        each.tick(*GOOD)
    assert shop.rows() == twin.rows()


def test_consumers_that_were_left_out_are_named(shop, format):
    mirror = build_mirror_asset("events", "iceberg" if format == "delta" else "delta", key="mirror")
    shop.tick(*GOOD)
    run = shop.tick(*BAD, only=[0, 1, 2, 3])
    shop.pipeline.run(*shop.assets, mirror, select=[mirror])
    result = shop.lake.rollback(["events", "orders"], before_run=run)
    assert [Path(each).name for each in result.left_out] == ["history", "mirror", "totals"]
    with pytest.raises(GapError, match=r"lake\.rollback"):
        shop.tick(only=[2])
    shop.lake.rollback([*NAMES, "mirror"], before_run=run)
    shop.tick(*LATER)
    assert shop.refreshes() == {"incremental"}


@pytest.mark.parametrize("done", range(6) if IS_THOROUGH else [2])
def test_a_rollback_that_was_cut_short_is_repeated(shop, done, monkeypatch):
    shop.tick(*GOOD)
    good, run, real, left = shop.rows(), shop.tick(*BAD), execution.commit, [None] * done

    with monkeypatch.context() as patch:
        patch.setattr(execution, "commit", lambda *arguments: left.pop() or real(*arguments))
        with pytest.raises(IndexError):
            shop.lake.rollback(NAMES, before_run=run)
    shop.tick(only=[1, 2, 3, 4])  # Meanwhile the tables that are done only lag.
    shop.lake.rollback(NAMES, before_run=run)
    assert shop.rows() == good


def test_a_run_that_overtakes_the_rollback_is_told(shop, monkeypatch):
    shop.tick(*GOOD)
    good, run, real = shop.rows(), shop.tick(*BAD), execution.commit

    def commit(handle, *arguments):
        if handle.name.endswith("events"):
            shop.tick(only=[2])
        return real(handle, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(execution, "commit", commit)
        with pytest.raises(ConflictError, match=r"history.*Stop the runs"):
            shop.lake.rollback(NAMES, before_run=run)
    shop.lake.rollback(NAMES, before_run=run)
    assert shop.rows() == good


def test_quarantined_rows_that_were_not_delivered_yet_never_arrive(shop, monkeypatch):
    shop.tick(*GOOD)
    good = shop.rows()
    with monkeypatch.context() as patch:
        patch.setattr(Quarantine, "deliver", lambda _: None)
        run = shop.tick(*BAD)
    shop.lake.rollback(NAMES, before_run=run)
    shop.tick()
    assert shop.rows() == good


@pytest.mark.parametrize("obstacle", ["expired", "source expired", "misspelt", "no such run"])
def test_nothing_changes_unless_all_can(shop, obstacle):
    shop.tick(*GOOD)
    run, names, kind = shop.tick(*BAD), NAMES, VersionNotFoundError
    if obstacle == "expired":
        shop.lake.table("totals").expire(**NOW)
    elif obstacle == "source expired":
        shop.lake.table("events").expire(**NOW)
        run, names, kind = shop.lake.table("orders").history()[0].run_id, NAMES[1:2], GapError
    elif obstacle == "misspelt":
        names, kind = [*NAMES, "order"], TableNotFoundError
    else:
        run, kind = run[:8], InputError
    files = [files_of(shop.lake.table(name)) for name in NAMES]
    with pytest.raises(kind):
        shop.lake.rollback(names, before_run=run)
    assert [files_of(shop.lake.table(name)) for name in NAMES] == files


@pytest.mark.parametrize("format", ["delta"])
def test_an_append_only_table_stops_it_before_its_consumers_go_back(shop, format):
    shop.tick(*GOOD)
    shop.lake.table("events").set_properties({"delta.appendOnly": "true"})
    run, versions = shop.tick(*BAD), shop.versions()
    with pytest.raises(ConstraintError, match="append-only"):
        shop.lake.rollback(NAMES, before_run=run)
    assert shop.versions() == versions


def test_a_column_that_the_bad_load_added_goes(pipeline):
    source = pipeline.source("source", pl.DataFrame({"id": [1]}))

    @lake_asset(mode="merge", primary_key="id", sequence_by="id", schema_mode="merge")
    def target(source: Changes):
        return source.upserts

    pipeline.run(target)
    moment = pause()
    source.append(pl.DataFrame({"id": [2], "junk": "x"}), schema_mode="merge")
    pipeline.run(target)
    pipeline.lake.rollback(["source", "target"], to=moment)
    source.append(pl.DataFrame({"id": [3]}))
    assert pipeline.run(target)["target"]["refresh"] == "incremental"
    assert pipeline.rows("target") == [(1,), (3,)]


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_column_that_was_replaced_comes_back(pipeline, format):
    table = pipeline.source("t", pl.DataFrame({"id": [1], "v": 1}), table_properties=PROPERTIES.get(format))
    moment = pause()
    table.drop_column("v")
    table.add_columns({"v": pl.Int32})
    for is_changed in (True, False):
        assert pipeline.lake.rollback(["t"], to=moment).tables[0].is_changed == is_changed
    assert pipeline.rows("t") == [(1, 1)]


def test_a_consumer_of_appends_never_gets_undone_ones_and_never_misses_them_silently(pipeline):
    @lake_asset(mode="append", ins={"source": dg.AssetIn(metadata={"changes": "appends"})})
    def copy(source: Changes):
        return source.upserts

    source = pipeline.source("source", pl.DataFrame({"id": [1]}))
    first, second = source.version, source.append(pl.DataFrame({"id": [2]})).version
    for version in (second, first, second):  # Nothing was skipped, so nothing is missed.
        source.restore(version)
        pipeline.run(copy)
    third = source.append(pl.DataFrame({"id": [3]})).version
    source.restore(first)
    pipeline.run(copy)
    assert pipeline.rows("copy") == [(1,), (2,)]
    source.restore(third)
    with pytest.raises(GapError, match="brought back appends"):
        pipeline.run(copy)


@pytest.mark.through_dagster
def test_what_another_run_took_from_the_bad_one_goes_too(pipeline):
    @lake_asset(mode="append")
    def first():
        return pl.DataFrame({"id": [ids.pop()]})

    @lake_asset
    def second(first):
        if not ids and (meanwhile := others.pop() if others else None):
            time.sleep(0.05)
            meanwhile.overwrite(first)
        return first

    ids, others = [666, 1], []
    pipeline.run(first, second)
    others.append(pipeline.lake.table("second"))
    pipeline.run(first, second)
    pipeline.lake.rollback([first, second], before_run=pipeline.lake.table("first").history()[0].run_id)
    assert pipeline.rows("second") == [(1,)]


@pytest.mark.through_dagster
def test_exclusions_add_up_and_a_file_that_was_corrected_before_is_loaded(pipeline, tmp_path):
    (landing := tmp_path / "landing").mkdir()
    files = build_ingest_asset("files", landing)
    for name, id in (("a", 1), ("b", 98), ("c", 99), ("b", 2)):
        (landing / f"{name}.csv").write_text(f"id,x\n{id},0\n")
        pipeline.run(files)
    for commit in pipeline.lake.table("files").history()[1:3]:
        pipeline.lake.rollback([files], before_run=commit.run_id, exclude_files=True)
    pipeline.run(files)
    assert pipeline.rows("files", "id") == [(1,), (2,)]


def test_each_partition_goes_on_from_its_own_cursor(pipeline):
    source = pipeline.source("source", pl.DataFrame({"id": [1, 2], "day": ["a", "b"]}))

    @lake_asset(
        mode="append",
        partitions_def=dg.StaticPartitionsDefinition(["a", "b"]),
        partition_expr="day",
        ins={"source": dg.AssetIn(metadata={"partition_expr": "day", "changes": "appends"})},
    )
    def daily(source: Changes):
        return source.upserts

    for day in "ab":
        pipeline.run(daily, partition=day)
    source.append(pl.DataFrame({"id": [3, 4], "day": ["a", "b"]}))
    pipeline.run(daily, partition="a")
    moment = pause()
    source.append(pl.DataFrame({"id": [98, 99], "day": ["a", "b"]}))
    for day in "ab":
        pipeline.run(daily, partition=day)
    pipeline.lake.rollback(["source", daily], to=moment)
    source.expire(**NOW)
    assert [pipeline.run(daily, partition=day)["daily"]["refresh"] for day in "ab"] == [
        "unchanged",
        "incremental",
    ]
    assert pipeline.rows("daily", "id") == [(1,), (2,), (3,), (4,)]


@pytest.mark.through_dagster
@pytest.mark.parametrize("exclude", [False, True, "BAD*"])
def test_the_bad_files_can_be_left_out_until_they_are_corrected(pipeline, tmp_path, exclude):
    (landing := tmp_path / "landing").mkdir()
    files = build_ingest_asset("files", landing)
    for name, id in (("good", 1), ("bad", 99), ("later", 2)):
        (landing / f"{name}.csv").write_text(f"id,x\n{id},0\n")
        pipeline.run(files)
    run = pipeline.lake.table("files").history()[1].run_id
    assert pipeline.instance.get_run_by_id(run)
    with pytest.raises(InputError, match=r"is called 'good\.csv'"):
        pipeline.lake.rollback([files], before_run=run, exclude_files=["good.csv"])
    for is_changed in (True, False):
        [told] = pipeline.lake.rollback([files], before_run=run, exclude_files=exclude).tables
        assert (told.is_changed, told.excluded_files) == (is_changed, ["bad.csv"] * bool(exclude))
    (landing / "bad.csv").touch()
    assert pipeline.run(files)["files"]["files_excluded"] == bool(exclude)
    assert pipeline.rows("files", "id") == [(1,), (2,), *[(99,)] * (not exclude)]
    (landing / "bad.csv").write_text("id,x\n3,0\n")
    for _ in range(2):
        pipeline.run(files)
    assert pipeline.rows("files", "id") == [(1,), (2,), (3 if exclude else 99,)]


@pytest.mark.through_dagster
def test_the_job_takes_a_selection(shop):
    shop.tick(*GOOD)
    good, run = shop.rows(), shop.tick(*BAD)
    own = dg.Definitions(shop.assets, resources=shop.pipeline.resources)
    job = dg.Definitions.merge(own, build_maintenance_defs(shop.assets)).resolve_job_def(
        "lake_maintenance_rollback"
    )

    def launch(**config):
        return job.execute_in_process(
            QUIET | {"ops": {"rollback": {"config": config}}}, shop.pipeline.instance
        )

    planned = launch(assets="events", before_run=run, dry_run=True)
    [output] = (each for each in planned.all_events if each.is_successful_output)
    assert output.step_output_data.metadata["lake/left_out"].value == "history, orders"
    with pytest.raises(InputError, match="no selection"):
        launch(assets="event+", before_run=run)
    result = launch(assets="events+", before_run=run)
    assert shop.rows() == good
    assert {each.asset_key.to_user_string() for each in result.get_asset_materialization_events()} >= set(
        NAMES
    )
    assert shop.lake.table("totals").history()[0].run_id == result.run_id


def test_the_command_takes_places(shop):
    shop.tick(*GOOD)
    good, run = shop.rows(), shop.tick(*BAD)
    places = [shop.lake.table(name).uri for name in NAMES]
    history = CliRunner().invoke(main, ["history", places[0], "-o", "json"])
    assert json.loads(history.stdout)[0]["run_id"] == run
    plan = CliRunner().invoke(main, ["rollback", *places[:4], "--before-run", run, "--dry-run"])
    assert f"{places[4]} does not go back" in plan.output
    assert shop.rows() != good
    done = CliRunner().invoke(main, ["rollback", *places, "--before-run", run, "-o", "json"])
    assert [each["is_changed"] for each in json.loads(done.stdout)] == [True] * 6
    assert shop.rows() == good


def failing_job():
    @lake_asset(mode="append")
    def first():
        return pl.DataFrame({"id": [1]})

    @lake_asset(mode="append")
    def second(context, first: Changes):
        assert context.run.parent_run_id
        return first.upserts

    resources, jobs = {"io_manager": LakeIOManager(lake=lake())}, [dg.define_asset_job("tick")]
    defs = dg.Definitions([first, second], resources=resources, jobs=jobs, executor=dg.in_process_executor)
    return defs.resolve_job_def("tick")


def test_a_run_that_was_rolled_back_cannot_be_finished(pipeline, tmp_path, format, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", pipeline.lake.root)
    monkeypatch.setenv("TEST_FORMAT", format)
    with dg.instance_for_test() as instance:
        job = dg.reconstructable(failing_job)
        run = dg.execute_job(job, instance, QUIET).run_id
        pipeline.lake.rollback(["first"], before_run=run)
        again = dg.execute_job(
            job, instance, reexecution_options=dg.ReexecutionOptions.from_failure(run, instance)
        )
    assert "was rolled back" in str(again.get_step_failure_events()[0].step_failure_data.error)
    assert pipeline.rows("second") is None
