"""An outside source is read exactly once, by a cursor that is committed with the rows."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dagster_lake import (
    Audit,
    Changes,
    ConflictError,
    ConstraintError,
    Cursor,
    GapError,
    InputError,
    SchemaError,
    lake_asset,
    lake_view,
)
from dagster_lake.table.incremental import source_cursor
from tests.checks import assert_others_agree, data_files, path_in, tuples
from tests.orchestration.harness import Pipeline

DAYS = dg.StaticPartitionsDefinition(["a", "b"])


class Api:
    """Its rows are the numbers below `end`, two to a page."""

    def __init__(self, end=3):
        self.end, self.asked, self.meanwhile = end, [], []

    def asset(self, **options):
        @lake_asset(**{"mode": "append", **options})
        def numbers(context, cursor: Cursor) -> Iterator[pl.DataFrame]:
            self.asked.append(cursor.value)
            days, end = context.partition_keys if "partitions_def" in options else [None], self.end

            def pages():
                for start in range(cursor.value or 0, end, 2):
                    for day in days:
                        yield pl.DataFrame(
                            {"n": range(start, min(start + 2, end)), **({"day": day} if day else {})}
                        )
                    cursor.advance(min(start + 2, end))
                while self.meanwhile:
                    self.meanwhile.pop()()

            return pages()

        return numbers


def stored(pipeline):
    return [n for (n,) in pipeline.rows("numbers", "n")]


def test_the_cursor_follows_the_rows_through_upkeep_restore_rollback_and_full_refresh(pipeline):
    api = Api()
    numbers, told = api.asset(), []
    for api.end in (3, 3, 6):
        told.append(pipeline.run(numbers)["numbers"])
    assert [(each["refresh"], each["rows_inserted"]) for each in told] == [
        ("incremental", 3),
        ("unchanged", 0),
        ("incremental", 3),
    ]
    table = pipeline.lake.table("numbers")
    table.restore(int(told[0]["version"]))
    pipeline.run(numbers)
    pipeline.lake.rollback([numbers], before_run=table.history()[0].run_id)
    pipeline.run(numbers)
    table.overwrite(table.scan())
    table.compact(purge=True)
    table.expire(timedelta(0), force=True)
    pipeline.run(numbers)
    assert pipeline.run(numbers, full_refresh="true")["numbers"]["refresh"] == "full"
    assert (api.asked, stored(pipeline)) == ([None, 3, 3, 3, 3, 6, None], list(range(6)))
    assert_others_agree(table)


@pytest.mark.parametrize("way", ["raises", "returns None", "fails an audit", "has an empty page"])
def test_it_moves_only_with_a_commit(pipeline, way):
    api = Api()
    pipeline.run(api.asset())
    files = set(data_files(pipeline.lake.table("numbers")))

    @lake_asset(mode="append", audits=[Audit.unique("n")])
    def numbers(cursor: Cursor):
        cursor.advance(8)
        if way == "returns None":
            return None
        pages = {"raises": ([{"n": 1 // at}] for at in (1, 0)), "fails an audit": iter([{"n": 0}])}
        return pages.get(way, iter([pl.DataFrame([]), []]))

    if way in ("raises", "fails an audit"):
        with pytest.raises((ZeroDivisionError, ConstraintError)):
            pipeline.run(numbers)
    else:
        assert pipeline.run(numbers)["numbers"]["refresh"] == "unchanged"
    pipeline.run(api.asset())
    assert api.asked[-1] == (8 if way == "has an empty page" else 3)
    assert set(data_files(pipeline.lake.table("numbers"))) == files


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("other_end", [5, 7])
def test_of_two_overlapping_runs_one_commits(pipeline, format, other_end, is_first):
    if not is_first:
        pipeline.run(Api().asset())
    api, other = Api(5), Pipeline(pipeline.lake.root, format)
    api.meanwhile.append(lambda: other.run(Api(other_end).asset()))
    if other_end == 5:
        assert pipeline.run(api.asset())["numbers"]["refresh"] == "unchanged"
    else:
        with pytest.raises(ConflictError, match="another run"):
            pipeline.run(api.asset())
    assert stored(pipeline) == list(range(other_end))


def test_a_retry_after_the_commit_writes_nothing_and_loses_nothing(pipeline, monkeypatch):
    api, real, failures = Api(), source_cursor.commit_with_progress, [OSError("lost")]

    def failing(*arguments):
        result, api.end = real(*arguments), 5
        if failures:
            raise failures.pop()
        return result

    monkeypatch.setattr(source_cursor, "commit_with_progress", failing)
    numbers = api.asset(retry_policy=dg.RetryPolicy(1))
    assert [pipeline.run(numbers)["numbers"]["rows_inserted"] for _ in range(2)] == [3, 2]
    assert stored(pipeline) == list(range(5))


def test_each_partition_has_its_own(pipeline):
    api = Api()
    numbers = api.asset(
        partitions_def=DAYS, partition_expr="day", backfill_policy=dg.BackfillPolicy.single_run()
    )
    pipeline.run(numbers, partition=("a", "b"))
    api.end = 4
    pipeline.run(numbers, partition="a")
    with pytest.raises(InputError, match="different cursors"):
        pipeline.run(numbers, partition=("a", "b"))
    pipeline.run(numbers, partition="b", full_refresh="true")
    pipeline.run(numbers, partition=("a", "b"))
    assert api.asked == [None, 3, None, 4]
    assert pipeline.rows("numbers", "n", "day") == [(n, day) for n in range(4) for day in "ab"]


@pytest.mark.parametrize("cause", ["it never had one", "its file is lost"])
@pytest.mark.parametrize("way", ["start", "rebuild"])
def test_rows_without_a_cursor_are_a_gap(pipeline, cause, way):
    if cause == "it never had one":
        pipeline.run(lake_asset(lambda: pl.DataFrame({"n": range(3)}), name="numbers", mode="append"))
    else:
        pipeline.run(Api().asset())
        for path in path_in(pipeline.lake.table("numbers"), "_lake/state").iterdir():
            path.unlink()
    with pytest.raises(GapError, match="lake/start_cursor"):
        pipeline.run(Api(5).asset())
    for _ in range(2):  # A stored value wins over the tag.
        if way == "start":
            pipeline.run(Api(5).asset(), start_cursor='{"numbers": 3}')
        else:
            pipeline.run(Api(5).asset(on_gap="rebuild"))
    assert stored(pipeline) == list(range(5))


def test_pages_of_any_kind_make_one_commit(pipeline):
    @lake_asset
    def mixed():
        yield pl.DataFrame({"id": [1], "note": None, "tags": [[]]})
        yield [{"id": 2, "note": "b", "price": 2, "tags": [{"k": 1}]}]
        yield from ({"id": id, "price": 0.5} for id in (3, 4))
        yield pa.table({"id": [5]})
        yield pd.DataFrame({"id": [6]})
        yield pl.LazyFrame({"id": [7], "tags": [[{"v": "x"}]]})

    assert pipeline.run(mixed)["mixed"]["rows_inserted"] == 7
    table = pipeline.lake.table("mixed")
    assert tuples(table.scan().filter(id=2), "note", "price", "tags") == [("b", 2.0, [{"k": 1, "v": None}])]
    assert len(table.history()) == 1


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        ([{"v": 1}, [{"v": "1"}]], "Int64 in one page and String in another"),
        ([[{"v": 2**53 + 1}], [{"v": 0.5}]], "would round"),
        ([[{"v": 1}], 7], "a page is a int"),
        ([], "no columns"),
    ],
)
def test_pages_that_do_not_fit_are_refused(make_table, pages, message):
    table = make_table(pl.DataFrame({"v": [0.5]}))
    with pytest.raises((SchemaError, InputError), match=message):
        table.overwrite(iter(pages))
    assert tuples(table.scan()) == [(0.5,)]


def test_a_generator_of_events_is_still_dagsters(pipeline):
    @lake_asset(mode="append")
    def events() -> Iterator[dg.Output]:
        yield dg.Output(pl.DataFrame({"n": [1]}), metadata={"mine": 1})

    @lake_asset(output_required=False)
    def skipped():
        yield from ()

    told = pipeline.run(events, skipped)
    assert (list(told), told["events"]["mine"]) == (["events"], 1)


def test_an_asset_can_be_called_in_a_unit_test():
    assert pl.concat(Api().asset()(dg.build_asset_context()))["n"].to_list() == [0, 1, 2]


def with_changes(events: Changes, cursor: Cursor): ...


def with_cursor(cursor: Cursor): ...


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Cursor().advance(datetime.now()), "isoformat"),
        (lambda: Cursor().advance("x" * 2**16), "may have 65,536"),
        (lambda: lake_asset(with_cursor), 'mode="append"'),
        (lambda: lake_view(with_cursor), 'mode="append"'),
        (lambda: lake_asset(with_changes, mode="append"), "two assets"),
        (
            lambda: lake_asset(with_cursor, mode="scd2", primary_key="id", sequence_by=["a", "b"]),
            "one column",
        ),
    ],
)
def test_a_misuse_is_refused(use, message):
    with pytest.raises(InputError, match=message):
        use()


def test_a_cursor_that_moves_after_a_yielded_output_is_committed(pipeline):
    @lake_asset(mode="append")
    def numbers(cursor: Cursor):
        start = cursor.value or 0
        yield dg.Output(pl.DataFrame({"n": [start]}), metadata={"start": start})
        cursor.advance(start + 1)

    pipeline.run(numbers)
    pipeline.run(numbers)
    assert stored(pipeline) == [0, 1]


def test_a_cursor_without_a_value_never_starts_over_silently(pipeline):
    @lake_asset(mode="append")
    def numbers(cursor: Cursor):
        return pl.DataFrame({"n": [1]})

    with pytest.raises(InputError, match="cannot advance to None"):
        Cursor(1).advance(None)
    for tags in ({}, {"full_refresh": "true"}):
        pipeline.run(numbers, **tags)
        with pytest.raises(GapError, match="rows, but no cursor"):
            pipeline.run(numbers)
    assert stored(pipeline) == [1]


@pytest.mark.parametrize(
    "pages",
    [
        [[{"n": 2**53 + 1}, {"n": 0.5}]],
        [[{"n": 3}, {"n": True}]],
        [[{"n": 1}, {"n": "x"}]],
        [[{"n": date(2025, 1, 1)}, {"n": datetime(2025, 1, 1, 5)}]],
        [[{"n": datetime(2025, 1, 1)}, {"n": datetime(2025, 1, 1, tzinfo=UTC)}]],
        [[{"n": {"k": [2**53 + 1]}}], [{"n": {"k": [0.5]}}]],
    ],
)
def test_records_are_never_converted_to_fit_together(pipeline, pages):
    with pytest.raises(SchemaError, match="page"):
        pipeline.run(lake_asset(name="numbers")(lambda: iter(pages)))
    assert pipeline.rows("numbers") is None


def test_records_keep_their_values_from_run_to_run(pipeline):
    def reused(record={}):  # noqa: B006
        for number in (1, 2):
            record |= {"id": number, "kg": 1.5, "price": Decimal("9.99")}
            yield record

    results = [reused(), [{"id": 3, "kg": 2, "price": Decimal("10.00")}]]

    @lake_asset(mode="append")
    def parcels(cursor: Cursor):
        cursor.advance(len(results))
        return results.pop(0)

    for _ in range(2):
        pipeline.run(parcels)
    assert pipeline.rows("parcels", "id", "kg", "price") == [
        (1, 1.5, Decimal("9.99")),
        (2, 1.5, Decimal("9.99")),
        (3, 2.0, Decimal(10)),
    ]
