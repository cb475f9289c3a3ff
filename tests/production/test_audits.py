"""A table that would fail an audit is never published."""

import random
from datetime import timedelta

import dagster as dg
import polars as pl
import pytest

from dagster_lake import (
    Audit,
    Changes,
    ConstraintError,
    Expect,
    InputError,
    SchemaError,
    build_ingest_asset,
    build_sql_view,
    explain_view,
    lake_asset,
    lake_view,
    open_table,
)
from dagster_lake.audits import keys
from dagster_lake.orchestration.execution import commit as step_commit
from dagster_lake.table.scan import spool
from dagster_lake.table.transaction import commit
from tests.checks import assert_others_agree, data_files, data_files_read, tuples
from tests.orchestration.harness import QUIET
from tests.parts import IS_THOROUGH

DAYS = dg.StaticPartitionsDefinition(["a", "b", "c"])


def people(*rows):
    return pl.DataFrame(rows, {"id": pl.Int64, "email": pl.String, "team": pl.Int32}, orient="row")


def ids(values):
    return pl.DataFrame({"id": list(values)}, {"id": pl.Int64})


def following(*audits, **options):
    @lake_asset(mode="merge", primary_key="id", audits=audits, **options)
    def staff(events: Changes):
        return events.frame

    return staff


def checks(pipeline, asset, partition=None, **tags):
    """Whether the run succeeded, and its evaluations by name."""
    result = dg.materialize(
        [asset, *pipeline._sources],
        QUIET,
        pipeline.instance,
        pipeline.resources,
        partition,
        raise_on_error=False,
        tags=tags,
        selection=[asset],
    )
    found = {each.check_name: each for each in result.get_asset_check_evaluations()}
    assert result.success or not all(each.passed for each in found.values()), result.get_step_failure_events()
    return result.success, found


def violations(found):
    return {name: each.metadata["lake/violations"].value for name, each in found.items()}


def test_a_failed_audit_leaves_nothing_and_the_changes_are_offered_again(pipeline, row_updates):
    events = pipeline.source("events", people((1, "a", 1), (2, "b", 1), (3, None, 1)), primary_key="id")
    staff = following(Audit.unique("email"), row_updates=row_updates)
    pipeline.run(staff)
    table = pipeline.lake.table("staff")
    before = table.version, set(data_files(table))
    events.merge(people((4, "a", 1), (5, "e", 1), (6, None, 1)))
    succeeded, found = checks(pipeline, staff)
    assert (succeeded, violations(found)) == (False, {"unique_email": 2})
    assert found["unique_email"].metadata["lake/sample"].value.count("` a `") == 2
    assert (table.version, set(data_files(table))) == before

    events.merge(people((1, "z", 1)))  # The stored row makes room in the same commit.
    assert pipeline.run(staff)["staff"]["refresh"] == "incremental"
    assert tuples(table.scan()) == tuples(events.scan())
    assert_others_agree(table)


@pytest.mark.parametrize("mode", ["overwrite", "delete_missing"])
def test_a_truncated_export_passes_only_with_a_waiver(pipeline, mode):
    options = {"mode": "merge", "delete_missing": True} if mode == "delete_missing" else {}

    def export(count):
        audits = [Audit.row_count(max_drop=0.29)]
        return lake_asset(
            lambda: ids(range(count)), name="export", primary_key="id", audits=audits, **options
        )

    pipeline.run(export(100))
    with pytest.raises(ConstraintError, match=r"violations: 30.*lake/waive_audits=export:row_count"):
        pipeline.run(export(70))
    assert "waived_audits" not in pipeline.run(export(71))["export"]
    with pytest.raises(InputError, match="Did you mean 'row_count'"):
        pipeline.run(export(3), waive_audits="export:rowcount")
    with pytest.raises(ConstraintError):
        pipeline.run(export(3), waive_audits="other:row_count")
    assert pipeline.run(export(3), waive_audits="export:row_count")["export"]["waived_audits"] == "row_count"
    assert len(pipeline.rows("export")) == 3


def test_queries_see_the_whole_table_under_its_new_schema(pipeline):
    batches = [
        {"entry": [1, 1], "amount": [5, -5]},
        {"entry": [2, 2], "amount": [3, -3], "note": ["x", None]},
    ]
    audits = [
        Audit("balanced", "SELECT entry FROM this GROUP BY entry HAVING sum(amount) <> 0"),
        Audit("known", "SELECT * FROM this ANTI JOIN entries ON entry = id"),
        Audit("small", lambda this: this.filter(pl.col("amount") > 2), on_violation="warn"),
    ]

    @lake_asset(mode="append", schema_mode="merge", audits=audits)
    def ledger():
        return pl.DataFrame(batches.pop(0))

    pipeline.source("entries", ids([1, 2]))
    assert ledger.dependency_keys == {dg.AssetKey("entries")}
    pipeline.run(ledger)
    succeeded, found = checks(pipeline, ledger)
    assert (succeeded, violations(found)) == (True, {"balanced": 0, "known": 0, "small": 2})
    assert found["small"].severity == dg.AssetCheckSeverity.WARN
    batches.append({"entry": [1, 3], "amount": [1, 0]})
    succeeded, found = checks(pipeline, ledger)
    assert (succeeded, violations(found)) == (False, {"balanced": 1, "known": 1, "small": 2})
    assert len(pipeline.rows("ledger")) == 4


def test_a_reference_is_read_at_the_runs_pin_and_notices_a_lost_parent(pipeline):
    teams, events = pipeline.source("teams", ids([1, 2])), pipeline.source("events", people((1, "a", 1)))
    staff, first = following(Audit.references("team", "teams", "id")), teams.version
    pipeline.run(staff)
    teams.append(ids([3]))
    events.append(people((2, "b", 3), (3, "c", None)))
    with pytest.raises(ConstraintError, match="references_team"):
        pipeline.run(staff, versions=f"teams={first}")
    pipeline.run(staff)
    teams.delete("id = 2")
    assert pipeline.run(staff)["staff"]["refresh"] == "unchanged"
    teams.delete("id = 1")
    assert violations(checks(pipeline, staff)[1]) == {"references_team": 1}
    teams.expire(timedelta(0), force=True)
    assert violations(checks(pipeline, staff)[1]) == {"references_team": 1}


def test_a_table_can_refer_to_itself(pipeline):
    events = pipeline.source("events", people((1, "a", None), (2, "b", 1)), primary_key="id")
    staff = following(Audit.references("team", "staff", "id"))
    pipeline.run(staff)
    events.merge(people((3, "c", 4), (4, "d", 2)))
    pipeline.run(staff)
    events.delete("id = 1")
    assert violations(checks(pipeline, staff)[1]) == {"references_team": 1}


def test_once_a_table_has_passed_only_the_changes_are_looked_at(pipeline):
    teams, events = pipeline.source("teams", ids([0])), pipeline.source("events", people((0, "00", 0)))
    staff = following(Audit.unique("email"), Audit.references("team", "teams", "id"), Audit.row_count(0))
    pipeline.run(staff)
    pipeline.resources["io_manager"] = pipeline.resources["io_manager"].model_copy(update={"preview_rows": 0})
    table = pipeline.lake.table("staff")
    for id in (1, 2):
        old = {path.name for each in (teams, table) for path in data_files(each)}
        teams.append(ids([id]))
        events.append(people((id, f"0{id}", id)))
        with data_files_read() as opened:
            pipeline.run(staff)
        assert opened
        assert not old & {path.rpartition("/")[2] for path in opened}
    version = table.version
    with data_files_read() as opened:
        pipeline.run(staff)
    assert (opened, table.version) == (set(), version)


@pytest.mark.parametrize("way", ["by hand", "without the audit", "waived", "restored"])
def test_a_write_that_passed_no_audit_makes_the_next_one_look_at_all_rows(pipeline, way):
    events = pipeline.source("events", people((1, "a", 1)))
    staff = following(Audit.unique("email"))
    pipeline.run(staff)
    table = pipeline.lake.table("staff")
    if way == "by hand":
        table.append(people((2, "a", 1)))
    else:
        events.append(people((2, "a", 1)))
        pipeline.run(staff if way == "waived" else following(), waive_audits="unique_email")
    if way == "restored":
        bad = table.version
        table.delete("id = 2")
        pipeline.run(staff)
        table.restore(bad)
    table.compact()
    events.append(people((9, "z", 1)))
    assert violations(checks(pipeline, staff)[1]) == {"unique_email": 2}


def test_a_lost_race_is_judged_again(pipeline, monkeypatch):
    batches = [people((1, "a", 1)), people((2, "b", 1))]
    staff = lake_asset(lambda: batches.pop(0), name="staff", mode="append", audits=[Audit.unique("email")])
    pipeline.run(staff)
    table, real, rivals = pipeline.lake.table("staff"), commit.publish, [people((3, "b", 1))]

    def publish(*arguments):
        if rivals:
            open_table(table.uri).append(rivals.pop())
        return real(*arguments)

    monkeypatch.setattr(commit, "publish", publish)
    with pytest.raises(ConstraintError, match="unique_email"):
        pipeline.run(staff)
    assert (tuples(table.scan(), "id"), len(data_files(table))) == ([(1,), (3,)], 2)


def test_a_retry_after_the_commit_still_reports_its_audits(pipeline, monkeypatch):
    real, failures = step_commit.commit, [OSError("lost")]

    def failing(*arguments):
        result = real(*arguments)
        if failures:
            raise failures.pop()
        return result

    monkeypatch.setattr(step_commit, "commit", failing)
    options = {"mode": "append", "retry_policy": dg.RetryPolicy(1), "audits": [Audit.unique("id")]}
    succeeded, found = checks(pipeline, lake_asset(lambda: ids([1]), name="once", **options))
    assert (succeeded, violations(found), pipeline.rows("once")) == (True, {"unique_id": 0}, [(1,)])


def test_checks_have_partitions_and_the_row_count_is_of_the_runs_own(pipeline):
    sizes = {"a": 100, "b": 10, "c": 1}

    @lake_asset(
        partitions_def=DAYS,
        partition_expr="day",
        backfill_policy=dg.BackfillPolicy.single_run(),
        expect=[Expect("positive", "id >= 0")],
        audits=[Audit.row_count(0.2), Audit.unique(["day", "id"]), Audit.references("id", "known", "id")],
    )
    def daily(context):
        return pl.concat(
            ids(range(sizes[day])).with_columns(day=pl.lit(day)) for day in context.partition_keys
        )

    pipeline.source("known", ids(range(100)))
    ends = {"dagster/asset_partition_range_start": "a", "dagster/asset_partition_range_end": "b"}
    assert checks(pipeline, daily, **ends)[0]
    sizes["b"] = 7
    succeeded, found = checks(pipeline, daily, "b")
    assert (succeeded, violations(found)["row_count"]) == (False, 3)
    if hasattr(found["row_count"], "partition"):  # Older releases of Dagster have no checks by partition.
        assert {each.partition for each in found.values()} == {"b"}
        history = pipeline.instance.event_log_storage.get_asset_check_execution_history
        results = [
            (each.partition, each.status.name) for each in history(found["row_count"].asset_check_key, 9)
        ]
        latest, *earlier = [each for each in results if each[0]]
        assert (latest, sorted(earlier)) == (("b", "FAILED"), [("a", "SUCCEEDED"), ("b", "SUCCEEDED")])
    assert checks(pipeline, daily, "c")[0]


@pytest.mark.parametrize("language", ["polars", "sql"])
def test_a_view_that_fails_keeps_its_rows_and_its_state(pipeline, language):
    events = pipeline.source("events", people((1, "a", 1), (2, "b", 1), (3, "c", 2)))
    sql = "SELECT team, count(*) AS size FROM events GROUP BY 1"
    header = "-- audits:\n--   - unique: size\n--   - {name: few, query: FROM this WHERE size > 9}\n"

    @lake_view(audits=[Audit.unique("size")])
    def sizes(events):
        return events.group_by("team").agg(size=pl.len())

    view = sizes if language == "polars" else build_sql_view("sizes", header + sql)
    pipeline.run(view)
    events.append(people((4, "d", 2)))
    assert explain_view(view, pipeline.lake).startswith("incremental")
    for tags in ({}, {"full_refresh": "true"}):
        with pytest.raises(ConstraintError, match="unique_size"):
            pipeline.run(view, **tags)
    assert pipeline.rows("sizes") == [(1, 2), (2, 1)]
    events.append(people((5, "e", 2)))
    assert pipeline.run(view)["sizes"]["refresh"] == "incremental"
    assert pipeline.rows("sizes") == [(1, 2), (2, 3)]


def test_files_that_fail_an_audit_are_not_loaded_or_quarantined(pipeline, tmp_path):
    (landing := tmp_path / "landing").mkdir()
    rules = {
        "audits": [Audit.unique("id")],
        "expect": [Expect("positive", "id > 0", on_violation="quarantine")],
    }
    files = build_ingest_asset("files", landing, **rules)
    assert checks(pipeline, files)[1]["unique_id"].description == "There is no table yet."
    (landing / "a.csv").write_text("id,x\n1,1\n1,2\n-1,3\n")
    assert not checks(pipeline, files)[0]
    assert (pipeline.rows("files"), pipeline.rows("files_quarantine")) == (None, None)
    (landing / "a.csv").write_text("id,x\n1,1\n2,2\n-1,3\n")
    for _ in range(2):
        assert violations({"id": checks(pipeline, files)[1]["unique_id"]}) == {"id": 0}
    assert (pipeline.rows("files", "id"), pipeline.rows("files_quarantine", "id")) == ([(1,), (2,)], [(-1,)])


def test_an_overwrite_that_repeats_its_key_warns(pipeline):
    def told(values):
        return pipeline.run(lake_asset(lambda: ids(values), name="t", primary_key="id"))["t"].get("warnings")

    assert told([1, 2]) is None
    assert "'id' is repeated in 2 of the new rows" in told([1, 1, 1, 2])


@pytest.mark.parametrize("seed", range(6 if IS_THOROUGH else 1))
def test_the_counts_are_those_of_the_table_that_would_be(pipeline, seed, row_updates, monkeypatch):
    dice = random.Random(f"{seed} {row_updates}")
    monkeypatch.setattr(spool, "PIECE_BYTES", dice.choice([200, 2**20]))
    teams, events = (
        pipeline.source("teams", ids(range(8))),
        pipeline.source("events", people(), primary_key="id"),
    )
    audits = Audit.unique("email"), Audit.references("team", "teams", "id")
    staff = following(*audits, row_updates=row_updates)
    for _ in range(12 if IS_THOROUGH else 5):
        monkeypatch.setattr(keys, "_MOST_LOOKUPS", dice.choice([2, 1000, 1000]))
        events.merge(
            people(*((id, str(dice.randrange(40)), dice.randrange(8)) for id in dice.sample(range(12), 3)))
        )
        events.delete(f"id = {dice.randrange(12)}")
        teams.overwrite(ids(dice.sample(range(8), dice.choice([7, 8, 8]))))
        rows = events.scan().collect()
        broken = rows["email"].is_duplicated(), ~rows["team"].is_in(teams.scan().collect()["id"].implode())
        succeeded, found = checks(pipeline, staff)
        assert violations(found) == {"unique_email": broken[0].sum(), "references_team": broken[1].sum()}
        assert succeeded != (broken[0] | broken[1]).any()
        events.overwrite(rows.filter(~broken[0] & ~broken[1]))
        pipeline.run(staff)


@pytest.mark.parametrize("format", ["delta"])
@pytest.mark.parametrize(
    ("audit", "kind", "message"),
    [
        (Audit.unique("mail"), SchemaError, "'unique_mail' cannot be run.*'mail'"),
        (Audit.references("email", "events", "id"), SchemaError, "'email' is String"),
        (Audit("a", "SELECT nope FROM this"), InputError, "'a' cannot be run.*column 8"),
        (Audit("a", lambda this: this.filter(pl.col("nope"))), InputError, "'a' cannot be run.*nope"),
        (Audit("a", lambda this: True), InputError, "gave a bool"),
    ],
)
def test_an_audit_that_cannot_run_commits_nothing(pipeline, format, audit, kind, message):
    pipeline.source("events", people((1, "a", 1)))
    with pytest.raises(kind, match=message):
        pipeline.run(following(audit))
    assert pipeline.rows("staff") is None


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Audit("a b", "FROM this"), "letters"),
        (lambda: Audit("a", "SELEC 1"), "The audit 'a'"),
        (lambda: Audit("a", pl.col("x") > 1), "Expect"),
        (lambda: Audit.unique([]), "at least one"),
        (lambda: Audit.unique("a", on_violation="drop"), "'fail', 'warn'"),
        (lambda: Audit.references(["a", "b"], "t", "a"), "equally many"),
        (lambda: Audit.row_count(10), "from 0 to 1"),
        (lambda: following(Audit.unique("a"), Audit.unique("a")), "one name"),
        (lambda: following("unique"), "list of `Audit`"),
    ],
)
def test_a_wrong_audit_is_refused_when_it_is_declared(declare, message):
    with pytest.raises(InputError, match=message):
        declare()
