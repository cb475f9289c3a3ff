"""After a delete, a purge and an expiry, the value is in no file."""

import base64
import io
import os
import re
import time
import zlib
from contextlib import suppress
from datetime import datetime, timedelta

import fastavro
import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from dagster_lake import lake_view, open_table
from dagster_lake.storage.parquet_writer import WRITES_BLOOM_FILTERS
from dagster_lake.table.metadata.holds import place_hold
from tests.checks import assert_others_agree, files_of

NOW = {"older_than": timedelta(0), "force": True}
SECRET = "zz-secret"
"""It sorts last, so that it is a bound in statistics."""
FEEDS = {"delta": {"delta.enableChangeDataFeed": "true"}}


def people(*ids):
    names = [SECRET if id == 7 else f"name {id}" for id in ids]
    return pl.DataFrame({"id": ids, "name": names, "at": datetime(2024, 1, 1)})


def decoded(content):
    """All that a file says, whichever way it is packed."""
    yield content
    if content.startswith(b"PAR1"):
        file = pq.ParquetFile(io.BytesIO(content))
        yield repr([file.metadata.metadata, file.metadata.to_dict()]).encode()
        for row in file.read().to_pylist():
            yield repr(row).encode()
            for value in row.values():
                yield from decoded(value) if isinstance(value, bytes) else ()
    elif content.startswith(b"Obj\x01"):
        yield repr(list(fastavro.reader(io.BytesIO(content)))).encode()


def files_with_secret(table):
    def has_secret(path):
        for text in decoded(path.read_bytes()):
            if SECRET.encode() in text or any(SECRET.encode() in each for each in unpacked(text)):
                return True
        return False

    return sorted(str(path) for path in files_of(table) if has_secret(path))


def unpacked(text):
    for word in re.findall(rb"[A-Za-z0-9+/]{12,}=*", text):
        with suppress(ValueError, zlib.error):
            yield (plain := base64.b64decode(word))
            yield zlib.decompress(plain)


def erase(table):
    table.compact(purge=True)
    return table.expire(**NOW)


@pytest.mark.parametrize("key", ["id", "name"])
def test_an_erased_value_is_in_no_file(make_table, format, row_updates, key):
    options = {"primary_key": key, "row_updates": row_updates, "table_properties": FEEDS.get(format)}
    table = make_table(people(*range(200)), bloom_filters="name" if WRITES_BLOOM_FILTERS else None, **options)
    table.merge(people(7, 8), sequence_by="at")
    for number in range(12):  # Enough for a checkpoint.
        table.append(people(1_000 + number))
    table.merge(people(7), sequence_by="at", delete_when="id = 7")
    assert files_with_secret(table)
    assert erase(table).still_stored == []
    assert files_with_secret(table) == []
    assert open_table(table.uri).scan().collect().height == 211
    assert_others_agree(table)


def test_the_only_rows_of_a_table_can_be_erased(make_table, format):
    table = make_table(people(7), primary_key="id", table_properties=FEEDS.get(format))
    table.delete("id = 7")
    assert erase(table).still_stored == []
    assert files_with_secret(table) == []


@pytest.mark.parametrize("format", ["hudi"])
def test_a_value_in_archived_commits_can_be_erased(make_table, format):
    table = make_table(people(7), primary_key="name")
    for number in range(60):
        table.append(people(100 + number))
        if number % 20 == 19:
            table.expire(**NOW)
    assert any("history" in path.parts for path in files_of(table))
    table.delete("id = 7")
    assert erase(table).still_stored == []
    assert files_with_secret(table) == []
    assert_others_agree(table)


def test_a_history_table_forgets_the_events_of_an_erased_key(make_table):
    table = make_table(people(1).with_columns(valid_from="at", valid_to=pl.lit(None, pl.Datetime)).clear())
    for day in (1, 2):  # The second changes nothing, so only our state remembers it.
        table.merge_history(people(7, 8).with_columns(at=datetime(2024, 1, day)), "id", sequence_by="at")
    table.delete("id = 7")
    erase(table)
    assert files_with_secret(table) == []


@pytest.mark.on_disk
def test_erasure_does_not_rest_on_the_storages_clock(make_table):
    table = make_table(people(1).with_columns(valid_from="at", valid_to=pl.lit(None, pl.Datetime)).clear())
    for day in (1, 2):
        table.merge_history(people(7, 8).with_columns(at=datetime(2024, 1, day)), "id", sequence_by="at")
    table.expire(**NOW)
    table.delete("id = 7")
    for path in files_of(table):
        if "_delta_log" not in path.parts:  # Those files' times are the commits' own.
            os.utime(path, (time.time() + 60,) * 2)
    erase(table)
    assert files_with_secret(table) == []


def test_a_purge_keeps_a_history_delete_that_came_before_its_insert(make_table):
    table = make_table(people(1).with_columns(valid_from="at", valid_to="at").clear())
    early = people(7).with_columns(at=datetime(2024, 1, 5))
    table.merge_history(early, "name", sequence_by="at", delete_when="id = 7")
    erase(table)
    assert files_with_secret(table) == []
    table.merge_history(people(7), "name", sequence_by="at")
    assert table.scan().select("valid_from", "valid_to").collect().rows() == [
        (datetime(2024, 1, 1), datetime(2024, 1, 5))
    ]


@pytest.mark.on_disk
@pytest.mark.parametrize("format", ["delta"])
def test_the_condition_of_another_engines_delete_is_erased(make_table, format):
    table = make_table(people(7, 8))
    DeltaTable(table.uri).delete(f"name = '{SECRET}'")
    assert erase(table).still_stored == []
    assert files_with_secret(table) == []
    assert not table.compact(purge=True).committed


@pytest.mark.below_dagster
def test_a_view_forgets_what_its_source_erased(pipeline):
    source = pipeline.source("people", people(6, 7, 8))

    @lake_view()
    def counts(people: pl.LazyFrame):
        return people.group_by("name").agg(pl.col("id").sum())

    pipeline.run(counts)
    view = pipeline.lake.table("counts")
    view.delete("id = 7")
    erase(view)
    assert files_with_secret(view) == []

    source.delete("id = 7")
    assert pipeline.run(counts)["counts"]["refresh"] == "full"
    source.append(people(7))
    pipeline.run(counts)
    source.delete("id = 7")
    assert pipeline.run(counts)["counts"]["refresh"] == "incremental"
    for table in (view, source):
        assert erase(table).still_stored == []
        assert files_with_secret(table) == []
    assert pipeline.rows("counts", "id") == [(6,), (8,)]


def test_the_report_names_what_keeps_a_value(make_table):
    table = make_table(people(*range(200)), primary_key="id")
    before = table.version
    table.delete("id = 7")
    place_hold(table._handle, "consumer", table._handle.format.state(before), None)
    assert "Dead rows in live files (1), until `compact(purge=True)`." in table.expire().still_stored
    table.compact(purge=True)
    assert any(
        "which `older_than` keeps" in each or "own retention" in each for each in table.expire().still_stored
    )
    assert any("`keep_last`" in each for each in table.expire(keep_last=3, dry_run=True, **NOW).still_stored)
    assert f"Version {before}, which consumer holds." in table.expire(**NOW).still_stored
    assert files_with_secret(table)
    table.release_hold("consumer")
    assert table.expire(**NOW).still_stored == []
    assert files_with_secret(table) == []


@pytest.mark.parametrize("format", ["iceberg"])
def test_the_report_names_a_tag(make_table, format):
    table = make_table(people(7, 8))
    table.create_tag("audit")
    table.delete("id = 7")
    [place] = erase(table).still_stored
    assert "'audit'" in place
