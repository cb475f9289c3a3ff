"""Any history of writes and maintenance agrees with a model kept in memory."""

import uuid
from collections import Counter
from datetime import timedelta
from itertools import combinations

import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dagster_lake import VersionNotFoundError, create_table, open_table
from tests.checks import assert_others_agree
from tests.parts import IS_THOROUGH

SCHEMA = {"id": pl.Int64, "part": pl.String, "v": pl.Int64}
ROW = st.tuples(
    st.none() | st.integers(0, 9), st.sampled_from(["a", "b", None]), st.none() | st.integers(0, 2)
)
ROWS = st.lists(ROW, min_size=1, max_size=8)


def frame(rows):
    return pl.DataFrame(rows, schema=SCHEMA, orient="row")


def counted(rows):
    return Counter(rows.select(*SCHEMA).collect().rows())


class Machine(RuleBasedStateMachine):
    def __init__(self, folder, format, row_updates):
        super().__init__()
        self.folder = f"{folder}/{uuid.uuid4()}"
        self.options = {"format": format, "row_updates": row_updates}
        self.kept, self.expired, self.table = {}, [], None
        self.refuses_null_keys = False

    def allowed(self, rows):
        return [row for row in rows if row[0] is not None or not self.refuses_null_keys]

    @property
    def rows(self):
        return next(reversed(self.kept.values()), Counter())

    def expect(self, rows):
        self.kept[self.table.version] = +Counter(rows)
        assert counted(self.table.scan()) == self.rows

    @initialize(is_keyed=st.booleans(), is_partitioned=st.booleans(), rows=ROWS)
    def create(self, is_keyed, is_partitioned, rows):
        key, partition_by = ["id"] * is_keyed, ["part"] * is_partitioned
        self.table = create_table(
            self.folder, SCHEMA, primary_key=key, partition_by=partition_by, **self.options
        )
        self.refuses_null_keys = is_keyed and self.table.format == "hudi"
        self.append(rows)

    @rule(rows=ROWS)
    def append(self, rows):
        rows = self.allowed(rows)
        self.table.append(frame(rows))
        self.expect(self.rows + Counter(rows))

    @rule(rows=ROWS, part=st.sampled_from(["a", "b", None]))
    def overwrite(self, rows, part):
        rows = [row for row in self.allowed(rows) if part in (None, row[1])]
        self.table.overwrite(frame(rows), where=part and f"part = '{part}'")
        self.expect([row for row in self.rows.elements() if part not in (None, row[1])] + rows)

    @rule(rows=st.lists(ROW, max_size=5, unique_by=lambda row: row[0]))
    def merge(self, rows):
        rows = self.allowed(rows)
        self.table.merge(frame(rows), on="id", delete_when="v = 0")
        keys = {row[0] for row in rows}
        self.expect(
            [row for row in self.rows.elements() if row[0] not in keys] + [row for row in rows if row[2] != 0]
        )

    @rule(id=st.integers(0, 9), width=st.integers(0, 2))
    def delete(self, id, width):
        self.table.delete(pl.col("id").is_between(id, id + width))
        self.expect(row for row in self.rows.elements() if row[0] not in range(id, id + width + 1))

    @rule(id=st.integers(0, 9), v=st.integers(0, 2))
    def update(self, id, v):
        self.table.update({"v": v}, f"id = {id}")
        self.expect((*row[:2], v) if row[0] == id else row for row in self.rows.elements())

    @rule(data=st.data())
    def restore(self, data):
        versions = list(self.kept)
        version = versions[data.draw(st.integers(0, len(versions) - 1))]
        self.table.restore(version)
        self.expect(self.kept[version])

    @rule()
    def compact(self):
        self.table.compact()
        assert self.table.remove_orphans(timedelta(0), force=True) == []
        self.expect(self.rows)

    @precondition(lambda self: len(self.kept) > 4)
    @rule(keep_last=st.integers(1, 6))
    def expire(self, keep_last):
        self.check_history()
        self.table.expire(timedelta(0), keep_last, force=True)
        self.expired += list(self.kept)[:-keep_last]
        self.kept = dict(list(self.kept.items())[-keep_last:])

    def teardown(self):
        if self.kept:
            self.check_history()
            assert_others_agree(self.table)

    def check_history(self):
        table = open_table(self.table.uri)
        for version, rows in self.kept.items():
            assert counted(table.scan(version=version)) == rows
        for version in self.expired:
            with pytest.raises(VersionNotFoundError):
                table.scan(version=version)
        for since, until in combinations(self.kept, 2):
            self.check_changes(table, since, until)

    def check_changes(self, table, since, until):
        before, after = self.kept[since], self.kept[until]
        net = table.changes(since, until)
        kinds = by_kind(net)
        assert kinds["insert"] + kinds["update_postimage"] == after - before
        assert kinds["delete"] + kinds["update_preimage"] == before - after
        shared_keys = keys(after - before) & keys(before - after) if table.primary_key else Counter()
        assert keys(kinds["update_preimage"]) == keys(kinds["update_postimage"]) == shared_keys
        assert counted(net.deletes) == kinds["delete"]
        assert after - before <= counted(net.upserts) <= after
        assert net.is_empty == (before == after)
        if until == next(reversed(self.kept)):
            kinds = by_kind(table.changes(since, until, net=False))
            gained, lost = (
                kinds["insert"] + kinds["update_postimage"],
                kinds["delete"] + kinds["update_preimage"],
            )
            assert before + gained == after + lost


def by_kind(changes):
    kinds = {kind: Counter() for kind in ("insert", "delete", "update_preimage", "update_postimage")}
    for kind, *row in changes.frame.select("_change_type", *SCHEMA).collect().rows():
        kinds[kind][tuple(row)] += 1
    return kinds


def keys(rows):
    return Counter(row[0] for row in rows.elements())


def test_any_history_agrees_with_the_model(folder, format, row_updates):
    is_thorough = IS_THOROUGH and "://" not in str(folder)  # A bucket takes several times as long.
    limits = settings(max_examples=10 if is_thorough else 3, stateful_step_count=14)
    run_state_machine_as_test(lambda: Machine(folder, format, row_updates), settings=limits)
