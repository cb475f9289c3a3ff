"""A history believes its rows over the events that it remembers."""

from datetime import timedelta

import polars as pl
import pytest
from deltalake import DeltaTable

from dagster_lake import create_table
from tests.checks import assert_others_agree, tuples
from tests.state.machine import NOW, PROPERTIES
from tests.table.maintenance.test_purge import SECRET, files_with_secret

EVENT = {"id": pl.Int64, "at": pl.Int64, "city": pl.String, "note": pl.String}
SPAN = {"valid_from": pl.Int64, "valid_to": pl.Int64}


def take(table, *rows, names=None, **options):
    names = names or {}
    events = pl.DataFrame(rows, EVENT, orient="row").rename(names)
    table.merge_history(events, sequence_by="at", track_columns=[names.get("city", "city")], **options)


def versions(table, *names):
    return tuples(table.scan(), "valid_from", "valid_to", *names)


@pytest.fixture
def table(folder, format):
    return create_table(
        f"{folder}/history", EVENT | SPAN, format, ["id", "valid_from"], row_updates="copy_on_write"
    )


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_its_values_follow_columns_that_swap_names(table, format):
    table.set_properties(PROPERTIES.get(format, {}))
    take(table, (1, 1, "A", "first"), (1, 5, "A", "last"))
    for old, new in (("city", "spare"), ("note", "city"), ("spare", "note"), ("id", "key")):
        table.rename_column(old, new)
    take(table, (1, 3, "B", "late"), names={"city": "note", "note": "city", "id": "key"})
    assert versions(table, "note", "city") == [
        (1, 3, "A", "first"),
        (3, 5, "B", "late"),
        (5, None, "A", "last"),
    ]


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_its_values_follow_nested_fields(folder, format):
    def event(at, city, **fields):
        return pl.DataFrame({"id": [1], "at": at, "city": city, "tags": [[fields]]})

    first = event(1, "A", old=1, gone=1)
    table = create_table(
        str(folder), {**first.schema, **SPAN}, format, table_properties=PROPERTIES.get(format)
    )
    options = {"on": "id", "sequence_by": "at", "track_columns": ["city"]}
    table.merge_history(pl.concat([first, event(5, "A", old=5, gone=5)]), **options)
    table.rename_column("tags.element.old", "new")
    table.drop_column("tags.element.gone")
    table.add_columns({"gone": pl.Int64}, inside="tags.element")
    table.merge_history(event(3, "B", new=3, gone=3), **options)
    assert [tags for *_, [tags] in versions(table, "tags")] == [
        {"new": 1, "gone": None},
        {"new": 3, "gone": 3},
        {"new": 5, "gone": None},
    ]


@pytest.mark.parametrize("last", [SECRET, None])
def test_a_redacted_value_is_in_no_file_and_never_comes_back(table, last):
    take(table, (1, 1, "A", SECRET), (1, 5, "A", last))
    table.update({"note": None}, "id = 1")
    table.compact(purge=True)
    table.expire(**NOW)
    assert files_with_secret(table) == []
    take(table, (1, 3, "B", "late"))
    assert versions(table, "note") == [(1, 3, None), (3, 5, "late"), (5, None, None)]


@pytest.mark.on_disk
@pytest.mark.parametrize("format", ["delta"])
def test_another_engines_edits_count_too(table, format):
    take(table, *((id, at, "A", SECRET) for id in (1, 2) for at in (1, 5)))
    DeltaTable(table.uri).update({"city": "'X'", "note": "'redacted'"}, predicate="id = 1")
    DeltaTable(table.uri).delete("id = 2")
    take(table, (1, 3, "B", "late"), (2, 7, "C", "new"))
    assert versions(table, "city", "note") == [
        (1, 3, "X", "redacted"),
        (3, 5, "B", "late"),
        (5, None, "X", "redacted"),
        (7, None, "C", "new"),
    ]


def test_versions_that_an_edit_has_made_alike_stay_apart(table):
    take(table, (1, 1, "A", None), (1, 2, "B", None))
    table.update({"city": "X"}, "id = 1")
    take(table, (1, 3, "X", None), (1, 4, "C", None))
    assert versions(table, "city") == [(1, 2, "X"), (2, 4, "X"), (4, None, "C")]
    assert_others_agree(table)


def test_a_version_that_is_closed_or_reopened_by_hand_stays_so(table):
    take(
        table,
        (1, 1, "A", None),
        (1, 5, "A", None),
        (2, 1, "A", None),
        (2, 5, "gone", None),
        delete_when="city = 'gone'",
    )
    table.update({"valid_to": 3, "at": 1}, "id = 1")
    table.update({"valid_to": None}, "id = 2")
    take(table, (1, 9, "B", None), (2, 9, "B", None))
    assert tuples(table.scan(), "id", "valid_from", "valid_to") == [
        (1, 1, 3),
        (1, 9, None),
        (2, 1, 9),
        (2, 9, None),
    ]


def test_an_overwrite_of_a_key_takes_its_deletes(table):
    take(table, (1, 5, "gone", None), (2, 5, "gone", None), delete_when="city = 'gone'")
    table.overwrite(table.scan().clear(), "id = 1")
    take(table, (1, 1, "A", None), (2, 1, "A", None))
    assert tuples(table.scan(), "id", "valid_to") == [(1, None), (2, 5)]


def test_a_delete_that_a_purge_has_hashed_lapses_too(table):
    take(table, (1, 5, "gone", None), delete_when="city = 'gone'")
    table.compact(purge=True)
    take(table, (1, 1, "A", None), tombstone_retention=timedelta(0))
    assert versions(table) == [(1, None)]


@pytest.mark.parametrize("format", ["delta"])
def test_another_engines_restore_undoes_its_events(table, format):
    take(table, (1, 1, "A", "first"))
    version = table.version
    take(table, (1, 9, "A", "last"))
    DeltaTable(table.uri).restore(version)
    take(table, (1, 3, "B", "late"))
    assert versions(table, "city") == [(1, 3, "A"), (3, None, "B")]


def test_an_overwrite_of_some_rows_replaces_the_values_of_their_events(table):
    take(table, (1, 1, "A", SECRET), (1, 5, "A", None))
    table.overwrite(table.scan(), where="city = 'A'")
    take(table, (1, 3, "B", "late"))
    assert versions(table, "note") == [(1, 3, None), (3, 5, "late"), (5, None, None)]


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_purge_erases_a_field_that_was_dropped_and_added_again(folder, format):
    note = pl.Struct({"n": pl.Int64, "text": pl.String})
    table = create_table(
        str(folder),
        EVENT | {"note": note} | SPAN,
        format,
        ["id", "valid_from"],
        table_properties=PROPERTIES.get(format),
    )
    notes = [{"n": 1, "text": SECRET}, {"n": 1, "text": None}]
    rows = pl.DataFrame({"id": 1, "at": [1, 5], "city": "A", "note": notes})
    table.merge_history(rows, sequence_by="at", track_columns=["city"])
    table.drop_column("note.text")
    table.add_columns({"text": pl.String}, inside="note")
    table.compact(purge=True)
    table.expire(**NOW)
    assert not files_with_secret(table)


@pytest.mark.parametrize("format", ["iceberg"])
def test_a_column_may_be_named_like_a_pattern(table, format):
    table.rename_column("note", "^n.*$")
    for event in ((1, 1, "A", "first"), (1, 5, "A", "last"), (1, 3, "B", "late")):
        take(table, event, names={"note": "^n.*$"})
    assert table.to_arrow().sort_by("valid_from")["^n.*$"].to_pylist() == ["first", "late", "last"]
