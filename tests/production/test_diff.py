import json
import random
from collections import Counter
from datetime import UTC, datetime

import polars as pl
import pytest
from click.testing import CliRunner

from dagster_lake import InputError, SchemaError, create_table
from dagster_lake.cli.main import main
from dagster_lake.table.scan import spool
from tests.checks import tuples
from tests.parts import FORMATS


@pytest.fixture
def pair(tmp_path, format):
    """In two formats."""

    def make(old, new, **options):
        tables = []
        for name, rows, own in (("old", old, FORMATS[FORMATS.index(format) - 1]), ("new", new, format)):
            tables.append(create_table(tmp_path / name, rows.schema, own, **options))
            tables[-1].append(rows)
        return tables

    return make


OLD = pl.DataFrame({"id": [1, 2, 3, 4], "v": [1.0, float("nan"), None, 4.0], "gone": "x"}).cast(
    {"id": pl.Int32}
)
NEW = pl.DataFrame(
    {"id": [2, 3, 4, 5], "v": [float("nan"), 3.0, 4.0, 5.0], "note": [None, None, "\x1b[2J", None]}
)


def test_rows_are_paired_by_their_key_across_columns_and_types(pair):
    old, new = pair(OLD, NEW, primary_key="id")
    changes = new.diff(old)
    assert tuples(changes.frame, "id", "_change_type") == [
        (1, "delete"),
        *((id, f"update_{half}image") for id in (3, 4) for half in ("post", "pre")),
        (5, "insert"),
    ]
    assert (tuples(changes.upserts, "id"), tuples(changes.deletes)) == ([(3,), (4,), (5,)], [(1, 1.0, None)])
    assert tuples(new.diff(old, columns=["v"]).upserts) == [(3, 3.0), (5, 5.0)]
    assert new.diff(new.snapshot()).is_empty
    with pytest.raises(SchemaError, match=r"/old: .*note"):
        new.diff(old, on="note")
    with pytest.raises(InputError, match="Give a Table"):
        new.diff(old.uri)


@pytest.mark.parametrize("key", [None, "a"])
def test_many_pieces_give_what_counting_gives(pair, key, monkeypatch):
    monkeypatch.setattr(spool, "PIECE_BYTES", 2000)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 4000)
    dice = random.Random(0)
    sides = [
        [(dice.choice([None, *range(60)]), dice.choice([None, "x", "y"])) for _ in range(500)] for _ in "ab"
    ]
    old, new = pair(*(pl.DataFrame(each, ["a", "b"], orient="row") for each in sides))
    frame = new.diff(old, on=key).frame.collect()
    is_old = pl.col("_change_type").is_in(["delete", "update_preimage"])
    before, after = map(Counter, sides)
    assert Counter(frame.filter(is_old).select("a", "b").rows()) == before - after
    assert Counter(frame.remove(is_old).select("a", "b").rows()) == after - before
    gone, come = (Counter(a for a, _ in each.elements()) for each in (before - after, after - before))
    assert Counter(frame.filter(_change_type="update_postimage")["a"]) == (gone & come if key else {})


def test_types_that_cannot_be_compared_are_named(pair):
    old, new = pair(
        pl.DataFrame({"id": 1, "v": [{"a": 1}]}), pl.DataFrame({"id": 1, "v": [[datetime.now(UTC)]]})
    )
    with pytest.raises(SchemaError, match="'v'"):
        new.diff(old).frame.collect()
    assert new.diff(old, columns=["id"]).is_empty


def test_a_number_that_a_new_type_rounds_has_changed(pair):
    old, new = pair(pl.DataFrame({"v": [1, 2**53 + 1]}), pl.DataFrame({"v": [1.0, 2.0**53]}))
    assert tuples(new.diff(old).upserts) == [(2.0**53,)]


def test_the_fields_of_a_struct_are_matched_by_name(pair):
    before = pl.DataFrame({"s": [{"a": 1, "b": 2}, {"a": 3, "b": 4}]})
    old, new = pair(before, pl.DataFrame({"s": [{"b": 2, "c": None, "a": 1}, {"b": 4, "c": 5, "a": 3}]}))
    assert tuples(new.diff(old).upserts) == [({"b": 4, "c": 5, "a": 3},)]


def test_the_command_shows_columns_counts_and_samples(pair):
    old, new = pair(OLD, NEW, primary_key="id")
    told = json.loads(
        CliRunner().invoke(main, ["diff", new.uri, old.uri, "--limit", "1", "-o", "json"]).stdout
    )
    assert [each["_change_type"][:9] for each in told.pop("sample")] == [
        "delete",
        "update_pr",
        "update_po",
        "insert",
    ]
    assert told == {
        "key": ["id"],
        "columns_added": {"note": "string"},
        "columns_removed": {"gone": "string"},
        "columns_retyped": {"id": "int32 to int64"},
        "rows_before": 4,
        "rows_after": 4,
        "rows_inserted": 1,
        "rows_updated": 2,
        "rows_deleted": 1,
        "updates_by_column": {"v": 1, "note": 1},
    }
    shown = CliRunner().invoke(main, ["diff", new.uri, old.uri]).stdout
    assert ("\\x1b[2J" in shown, "\x1b" in shown) == (True, False)
