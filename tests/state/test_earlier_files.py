"""State as the first release of format version 1 stored it, which named no column's identity."""

from contextlib import nullcontext
from datetime import UTC, datetime
from unittest.mock import patch

import polars as pl
import pytest

from dagster_lake import Expect, create_table
from dagster_lake.model.digest import digest
from dagster_lake.model.schema import identity
from dagster_lake.table.frames.stable_hash import key_hashes
from dagster_lake.table.incremental.refresh import NoRows
from dagster_lake.table.merge.upsert import Merge
from dagster_lake.table.metadata.state_store import write_state
from dagster_lake.table.state import following
from dagster_lake.table.transaction.commit import CommitOptions, commit
from tests.checks import tuples
from tests.state.machine import PROPERTIES
from tests.state.test_events import EVENT, SPAN, take, versions
from tests.state.test_quarantine import follower, rejected
from tests.state.test_tombstones import CDC, events, orders

pytestmark = pytest.mark.below_dagster
RENAMING = pytest.mark.parametrize("format", ["delta", "iceberg"])


def set_records(table, records):
    commit(table._handle, NoRows(), CommitOptions(records=lambda attempt: records))


def store(table, record, entries):
    set_records(table, {record: (number := write_state(table._handle.store, entries))})
    return number


def now():
    return pl.lit(datetime.now(UTC))


@RENAMING
def test_tombstones_were_hashed_in_the_order_of_the_keys_names(make_table, format):
    rows = events().select("shop", "id", "at", "op")
    table = make_table(rows, primary_key=["shop", "id"], table_properties=PROPERTIES.get(format))
    identities = [identity(table._handle.head().metadata.schema.field(name)) for name in ("id", "shop", "at")]
    hashes = key_hashes(pl.DataFrame({"id": [1], "shop": ["a"]}))
    entries = hashes.with_columns(_lake_sequence=pl.lit(5, pl.Int32), _lake_deleted_at=now())
    store(table, f"state/tombstones/{digest(repr(identities)):016x}", entries)
    table.rename_column("id", "zzz")
    table.merge(events((1, "a", 4, "U"), (2, "a", 4, "U")).rename({"id": "zzz"}), **CDC)
    assert tuples(table.scan(), "zzz") == [(2,)]


def test_tombstones_named_no_partition(pipeline):
    source = pipeline.source("events", events((1, "a", 5, "D"), (2, "b", 5, "D"), (3, "a", 1, "U")))
    with patch.object(Merge, "_origin", lambda *_: []):
        for shop in "ab":
            pipeline.run(orders(), partition=shop)
    source.delete("op = 'D'")
    source.append(events((1, "a", 4, "U"), (2, "a", 4, "U")))
    pipeline.run(orders(), partition="a", full_refresh="true")
    assert pipeline.rows("orders", "id") == [(1,), (3,)]


def test_hashed_deletes_named_no_key(folder, format):
    table = create_table(str(folder), EVENT | SPAN, format)
    deletes = key_hashes(pl.DataFrame({"id": [2]}))
    store(
        table, "state/hashed_deletes", deletes.with_columns(_lake_at=pl.lit(4, pl.Int64), _lake_arrived=now())
    )
    take(table, (2, 2, "C", "late"), on="id")
    assert versions(table) == [(2, 4)]


@RENAMING
@pytest.mark.parametrize("renames_before_the_upgrade", [False, True])
def test_a_history_kept_events_by_name_and_hashed_deletes_apart(folder, format, renames_before_the_upgrade):
    table = create_table(
        str(folder), EVENT | SPAN, format, ["id", "valid_from"], table_properties=PROPERTIES.get(format)
    )
    table.append(pl.DataFrame([(1, 5, "A", "last", 1, None)], EVENT | SPAN, orient="row"))
    repeats = pl.DataFrame([(1, 1, "A", "first"), (1, 5, "A", "last")], EVENT, orient="row")
    own = {
        "_lake_at": "at",
        "_lake_is_delete": False,
        "_lake_arrived": now(),
        "_lake_key_names": pl.lit(["id"]),
    }
    store(table, "state/events", repeats.with_columns(**own))
    deletes = key_hashes(pl.DataFrame({"id": [2]})).with_columns(
        _lake_at=pl.lit(4, pl.Int64), _lake_arrived=now()
    )
    store(table, "state/hashed_deletes", deletes)
    names = {"id": "key", "note": "remark"}
    with patch.object(following, "migrate") if renames_before_the_upgrade else nullcontext():
        for old, new in names.items():
            table.rename_column(old, new)
    take(table, (1, 3, "B", "late"), (2, 2, "C", "other"), names=names)
    assert versions(table, "remark") == [(1, 3, "first"), (2, 4, "other"), (3, 5, "late"), (5, None, "last")]


def test_an_outbox_kept_its_files_and_had_one_receipt_for_each_slot(pipeline):
    def batch(id):
        return rejected(id).with_columns(_violations=pl.lit(["paid"]), _quarantined_at=now())

    source = pipeline.source("source", rejected(0).with_columns(amount=1))
    pipeline.run(follower())
    out, batches = pipeline.lake.table("out"), [batch(1), batch(2), batch(3)]
    quarantine = pipeline.source("out_quarantine", pl.concat(batches[:2]))
    numbers = [store(out, f"state/quarantine/{slot}", rows) for slot, rows in enumerate(batches)]
    # The first was delivered, and brought back by a restore after its slot had been used again.
    prefix = f"delivered/{out._handle.head().table_id}"
    set_records(quarantine, {f"{prefix}/0": 12345, f"{prefix}/1": numbers[1]})
    source.append(rejected(4).cast({"amount": pl.Int32}))
    pipeline.run(follower())
    assert pipeline.rows("out_quarantine", "id") == [(1,), (2,), (3,), (4,)]


def test_an_outbox_set_no_marks_that_would_show_a_restore(pipeline):
    source = pipeline.source("source", rejected(0).with_columns(amount=1))
    pipeline.run(follower())
    version = (out := pipeline.lake.table("out")).version
    source.append(batch := rejected(1))
    pipeline.run(follower(expect=[Expect("paid", "amount > 0", on_violation="drop")]))
    delivered = batch.with_columns(_violations=pl.lit(["paid"]), _quarantined_at=now())
    number = store(out, "state/quarantine/0", delivered)
    set_records(
        pipeline.source("out_quarantine", delivered), {f"delivered/{out._handle.head().table_id}/0": number}
    )
    out.restore(version)
    source.append(rejected(2))
    pipeline.run(follower())
    assert pipeline.rows("out_quarantine", "id") == [(1,), (2,)]
