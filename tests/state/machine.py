"""A random history of an asset, its quarantine and a view of it, with every operation that state must follow.

`python -m tests.state.machine COUNT [FIRST_SEED]` runs many, on fresh seeds unless it is given one.
"""

import logging
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import dagster as dg
import polars as pl

from dagster_lake import (
    Changes,
    Expect,
    GapError,
    UnsupportedError,
    build_ingest_asset,
    lake_asset,
    lake_view,
    open_table,
)
from dagster_lake.table.write.quarantine import Quarantine
from tests.checks import assert_others_agree, assert_rows
from tests.orchestration.below_dagster import PipelineBelowDagster
from tests.other_writers import as_another_engine
from tests.parts import FORMATS
from tests.state.models import SHOPS, Appends, History, Merges

MODES = ["append", "merge", "scd2", "ingest"]
EVENT = {
    **dict.fromkeys(["id", "zone", "seq", "v", "w", "amount"], pl.Int32),
    **dict.fromkeys(["shop", "op", "note"], pl.String),
}
PROPERTIES = {"delta": {"delta.columnMapping.mode": "name", "delta.enableTypeWidening": "true"}}
NOW = {"older_than": timedelta(0), "force": True}


@dataclass
class Expected:
    """All that goes back with a restore."""

    table: Appends
    columns: dict
    """By a column's first name, its name and type."""
    cursors: dict = field(default_factory=dict)
    """By partition, how many batches were consumed."""
    files: set = field(default_factory=set)
    rejected: set = field(default_factory=set)
    outside_writes: str | None = None


class Machine:
    def __init__(self, folder, format, mode, seed):
        self.random = pick = random.Random(seed)
        self.pipeline = PipelineBelowDagster(Path(folder, "lake"), format, instance=object())
        self.landing, self.uri, self.format, self.mode = (
            Path(folder, "in"),
            f"{folder}/lake/out",
            format,
            mode,
        )
        self.is_partitioned = mode in ("append", "merge") and pick.random() < 0.5
        self.is_by_shop = self.is_partitioned or pick.random() < 0.3
        self.quarantines = pick.random() < 0.6
        self.options = {
            "table_properties": PROPERTIES.get(format),
            "row_updates": pick.choice(["merge_on_read", "copy_on_write"]),
        }
        model = {"merge": Merges(is_by_shop=self.is_by_shop), "scd2": History()}.get(mode, Appends())
        more = {"scd2": dict.fromkeys(["valid_from", "valid_to"], pl.Int32), "ingest": {"file": pl.String}}
        self.expected = Expected(model, {n: (n, dtype) for n, dtype in (EVENT | more.get(mode, {})).items()})
        self.source = self.pipeline.source("events", pl.DataFrame(schema=EVENT))
        self.sequences = pick.sample(range(1, 1000), 999)
        self.batches, self.withdrawn, self.versions, self.steps = [], set(), {}, []
        self.most_copies, self.rejected_as = Counter(), set()

    def play(self, steps):
        operations = {
            self.feed: 8,
            self.refresh_in_full: 1.5,
            self.rename: 2,
            self.drop_or_add: 1,
            self.widen: 1,
            self.change_type: 1,
            self.update: 2,
            self.delete: 2,
            self.overwrite: 1.5,
            self.restore: 2.5,
            self.purge: 1.5,
            self.clean_up: 0.7,
            self.tamper_with_view: 2,
        }
        chosen = self.random.choices(list(operations), list(operations.values()), k=steps)
        for operation in [self.feed, *chosen, self.feed]:
            self.steps.append(operation.__name__)
            operation()
            self.check_rows()
            self.versions[self.table.version] = deepcopy(self.expected)
        self.run(self.partitions())
        self.check_rows()
        self.refresh_view()
        if self.format != "delta":  # No reader at hand takes both of its properties.
            assert_others_agree(self.table)

    @property
    def table(self):
        return open_table(self.uri)

    def name(self, column):
        return self.expected.columns[column][0]

    def partitions(self, *, some=False):
        if not self.is_partitioned:
            return [None]
        return self.random.choice([["a"], ["b"], SHOPS]) if some else SHOPS

    # The operations.

    def feed(self):
        self.emit()
        # A step can die between its commit and the delivery to the quarantine.
        self.run(self.partitions(some=True), delivers=self.random.random() < 0.8)
        if self.random.random() < 0.4:
            self.refresh_view()

    def refresh_in_full(self):
        """Some events turn out to be mistakes."""
        if self.mode != "ingest":
            mistakes = [
                each["seq"] for batch in self.batches for each in batch if self.random.random() < 0.25
            ]
            self.source.delete(pl.col("seq").is_in(mistakes))
            self.withdrawn |= set(mistakes)
        self.run(self.partitions(some=True), in_full=True)

    def rename(self):
        column = self.random.choice(
            [each for each in self.expected.columns if not each.startswith(("valid", "shop"))]
        )
        name = f"{self.random.choice('az')}{len(self.steps)}_{column}"
        if self.alters(lambda: self.table.rename_column(self.name(column), name)):
            self.expected.columns[column] = name, self.expected.columns[column][1]

    def drop_or_add(self):
        column, columns = self.random.choice(["w", "note"]), self.expected.columns
        if column not in columns:
            self.table.add_columns({column: EVENT[column]})
            columns[column] = column, EVENT[column]
        elif self.alters(lambda: self.table.drop_column(self.name(column))):
            del columns[column]
            self.expected.table.edit(lambda row: True, {column: None})

    def widen(self):
        chosen = self.random.choice([["id"], ["v"], ["seq", "valid_from", "valid_to"]])
        for column in chosen:
            if self.expected.columns.get(column, (None, None))[1] == pl.Int32:
                self.table.widen_column(self.name(column), pl.Int64)
                self.expected.columns[column] = self.name(column), pl.Int64

    def change_type(self):
        """To one that is not wider, which takes a full refresh."""
        if self.mode != "ingest" and not self.is_partitioned:
            name, dtype = self.expected.columns["v"]
            self.expected.columns["v"] = name, pl.Int32 if dtype == pl.String else pl.String
            self.run([None], in_full=True, schema_mode="overwrite")

    def update(self):
        column = self.random.choice([each for each in ("v", "w", "note") if each in self.expected.columns])
        value = f"edit {len(self.steps)}" if column == "note" else self.random.randint(0, 1)
        name, dtype = self.expected.columns[column]
        chosen, where = self.some_rows()
        self.write_outside(lambda table: table.update({name: pl.lit(value).cast(dtype)}, where), chosen)
        self.expected.table.edit(chosen, {column: value})
        self.get_past_a_gap()

    def delete(self):
        chosen, where = self.some_rows()
        self.write_outside(lambda table: table.delete(where), chosen)
        self.expected.table.remove(chosen)
        self.get_past_a_gap()

    def overwrite(self):
        shop, (dropped, where) = self.random.choice([None, *SHOPS]), self.some_rows()
        within = None if shop is None else pl.col("shop") == shop
        rows = self.table.scan().remove(where)
        result = self.table.overwrite(rows if shop is None else rows.filter(within), within)
        if result.rows_inserted or result.rows_deleted:
            self.note_outside_write("edited" if shop else "replaced")
        self.expected.table.overwrite(lambda row: not dropped(row), shop)
        if shop is None and not self.expected.table.rows:
            self.expected.files = None
        self.get_past_a_gap()

    def restore(self):
        kept = [each.version for each in self.table.history() if each.version in self.versions]
        self.table.restore(version := self.random.choice(kept[:5]))
        self.expected = deepcopy(self.versions[version])

    def purge(self):
        self.table.compact(purge=True)
        self.table.remove_orphans(**NOW)
        if self.random.random() < 0.6:
            self.expire()
            found = {
                value
                for path in Path(self.uri).glob("_lake/state/*")
                for rows in [pl.read_parquet(path)]
                if "_violations" not in rows.columns
                for values in rows.select(pl.col(pl.String))
                for value in values.drop_nulls()
                if value.startswith(("note ", "edit "))
            }
            assert found <= self.expected.table.notes()

    def clean_up(self):
        """Another engine takes the state files for orphans."""
        self.run(self.partitions())
        shutil.rmtree(Path(self.uri, "_lake/state"), ignore_errors=True)
        self.expected.files = None
        self.emit()
        before = deepcopy(self.expected)
        try:
            self.run(self.partitions())
        except GapError:
            assert self.mode in ("merge", "scd2")
            self.expected = before
        self.check_rows()
        self.run(self.partitions(), in_full=True)
        self.expire()

    def tamper_with_view(self):
        """Whatever is done to a view, its next refresh makes it equal its query."""
        self.refresh_view()
        view = open_table(uri := f"{self.pipeline.lake.root}/totals")

        def other_engine():
            with as_another_engine(uri) as table:
                table.update({"total": 99}, "id = 1")

        def replace_column():
            view.drop_column("total")
            view.add_columns({"total": pl.Int64})

        def swap_names():
            for old, new in (("total", "spare"), ("rows", "total"), ("spare", "rows")):
                view.rename_column(old, new)

        name, action = self.random.choice(
            [
                ("rename", lambda: view.rename_column("total", f"total{len(self.steps)}")),
                ("swap names", swap_names),
                ("drop", lambda: view.drop_column("total")),
                ("drop and add", replace_column),
                (
                    "new type",
                    lambda: view.overwrite(view.scan().cast({"total": pl.Int64}), schema_mode="overwrite"),
                ),
                ("update", lambda: view.update({"total": 77}, "id = 0")),
                ("delete", lambda: view.delete("id = 1")),
                ("overwrite", lambda: view.overwrite(view.scan().filter(shop="a", id=0), "shop = 'a'")),
                ("restore", lambda: view.restore(self.random.choice(view.history()[:3]).version)),
                ("purge", lambda: (view.compact(purge=True), view.expire(**NOW))),
                ("other engine", other_engine),
                ("clean-up", lambda: shutil.rmtree(Path(uri, "_lake/state"), ignore_errors=True)),
            ]
        )
        self.steps.append(f"({name})")
        with suppress(*[UnsupportedError] * (self.format == "hudi")):
            action()
        self.emit()
        self.run(self.partitions())
        self.refresh_view()

    # What the operations share.

    def emit(self):
        pick = self.random
        batch = [
            {
                "id": pick.randint(0, 1),
                "zone": pick.choice([1, 1, 1, 2]),
                "seq": (seq := self.sequences.pop()),
                "v": pick.choice([0, 0, 0, 1]),
                "w": pick.choice([0, 0, 0, 0, 1]),
                "amount": pick.choice([1, 2, 3, 4, -1]),
                "shop": pick.choice(SHOPS),
                "op": pick.choice("UUUD"),
                "note": f"note {seq}",
            }
            for _ in range(pick.randint(1, 5))
        ]
        self.batches.append(batch)
        self.source.append(pl.DataFrame(batch, EVENT))

    def alters(self, change):
        with suppress(*[UnsupportedError] * (self.format == "hudi")):
            return change().committed
        return False

    def some_rows(self):
        column, remainder = self.random.choice(["id", "seq"]), self.random.randint(0, 1)
        return lambda row: row[column] % 2 == remainder, pl.col(self.name(column)) % 2 == remainder

    def write_outside(self, write, chosen):
        is_ours = self.random.random() < 0.6
        self.steps.append("(by hand)" if is_ours else "(by another engine)")
        with nullcontext(self.table) if is_ours else as_another_engine(self.uri) as table:
            write(table)
        if any(map(chosen, self.expected.table.rows)):
            # In Iceberg, another engine's rewrite of every file looks like an overwrite.
            self.note_outside_write(
                "replaced" if self.table.history()[0].operation == "overwrite" else "edited"
            )

    def note_outside_write(self, kind):
        if self.expected.outside_writes != "replaced":
            self.expected.outside_writes = kind

    def get_past_a_gap(self):
        if self.expected.outside_writes != "replaced" or self.mode == "ingest":
            return
        self.emit()
        if self.expected.table.rows:
            with suppress(GapError):
                self.materialize(self.asset(), self.partitions())
                raise AssertionError("A table that was replaced went on from its cursor.")
        self.run(self.partitions(), start_version=self.source.version)

    def expire(self):
        self.refresh_view()  # Its hold would keep old versions.
        self.table.expire(**NOW)

    def asset(self, start_version=None, schema_mode=None):
        given = {c: each for c, each in self.expected.columns.items() if c in EVENT}
        rule = Expect("paid", pl.col(self.name("amount")) > 0, on_violation="quarantine")
        options = {**self.options, "expect": [rule] * self.quarantines, "schema_mode": schema_mode}
        options |= {"partition_by": ["shop"] * self.is_by_shop}
        if self.mode == "ingest":
            self.landing.mkdir(exist_ok=True)
            for number, batch in enumerate(self.batches):
                _as_stored(batch, given).write_csv(self.landing / f"{number}.csv")
            types = dict(given.values())
            return build_ingest_asset(
                "out", self.landing, schema_overrides=types, file_column=self.name("file"), **options
            )
        if self.mode != "append":
            options |= {"primary_key": [self.name("id"), self.name("zone")], "sequence_by": self.name("seq")}
            options |= {"delete_when": pl.col(self.name("op")) == "D"}
        if self.mode == "scd2":
            options["track_columns"] = [self.name(each) for each in ("v", "w") if each in given]
        reading = {
            "changes": "appends",
            "start_version": start_version,
            **self.partitioning("partition_expr"),
        }

        @lake_asset(
            mode=self.mode, ins={"events": dg.AssetIn(metadata=reading)}, **options, **self.partitioning()
        )
        def out(events: Changes):
            return events.upserts.select(
                pl.col(c).cast(dtype).alias(name) for c, (name, dtype) in given.items()
            )

        return out

    def partitioning(self, *only):
        options = {"partition_expr": "shop", "partitions_def": dg.StaticPartitionsDefinition(SHOPS)}
        return {name: options[name] for name in only or options} if self.is_partitioned else {}

    def materialize(self, asset, shops, *others, **tags):
        partition = shops[0] if len(shops) == 1 else tuple(shops)
        return self.pipeline.run(asset, *others, select=[asset], partition=partition, **tags)

    def run(self, shops, *, in_full=False, delivers=True, **options):
        expected, version = self.expected, self.table.version if self.versions else None
        self.steps.append(f"(run {shops}{' in full' * in_full}{' and die' * (not delivers)})")
        with (
            nullcontext() if delivers else patch.object(Quarantine, "deliver", _only_once(Quarantine.deliver))
        ):
            told = self.materialize(self.asset(**options), shops, full_refresh="out" if in_full else "false")
        if self.mode == "ingest":
            events = self.new_files()
        else:
            rebuilt = [
                shop for shop in shops if in_full or self.starts_over(shop, "start_version" in options)
            ]
            # Partitions that have consumed the same are taken as one, which is empty only if all are.
            if len(rebuilt) < len(shops) and "was empty" not in told["out"]["refresh_reason"]:
                rebuilt = [shop for shop in rebuilt if shop not in expected.cursors]
            if "start_version" in options:
                expected.cursors |= dict.fromkeys(shops, len(self.batches))
            events = [each for shop in shops for each in self.new_events(shop, shop in rebuilt)]
        self.take(events)
        if self.table.version != version:
            expected.outside_writes = None
        if delivers and self.quarantines:
            self.check_quarantine()

    def starts_over(self, shop, is_restarted):
        """With no rows, and no cursor or after another's write, an asset reads all of its input."""
        is_empty = all(shop not in (None, row["shop"]) for row in self.expected.table.rows)
        if shop not in self.expected.cursors:
            return is_empty and not is_restarted
        return is_empty and self.expected.outside_writes is not None

    def new_events(self, shop, is_rebuilt):
        start, self.expected.cursors[shop] = self.expected.cursors.get(shop), len(self.batches)
        batches = self.batches if is_rebuilt else self.batches[start:]
        events = [each for batch in batches for each in batch if shop in (None, each["shop"])]
        if is_rebuilt:
            self.expected.table.clear(shop)
            events = [each for each in events if each["seq"] not in self.withdrawn]
            self.most_copies.update(each["seq"] for each in events)
        return events

    def new_files(self):
        expected = self.expected
        is_by_rows = expected.files is None
        loaded = {row["file"] for row in expected.table.rows} if is_by_rows else expected.files
        names = [f"{number}.csv" for number in range(len(self.batches))]
        expected.files = set(names)
        events = [
            {**each, "file": name}
            for name, batch in zip(names, self.batches, strict=True)
            for each in batch
            if name not in loaded
        ]
        self.most_copies.update(each["seq"] for each in events if is_by_rows)
        return events

    def take(self, events):
        columns, is_keyed = self.expected.columns, self.mode in ("merge", "scd2")
        rejected = {
            each["seq"]
            for each in events
            if self.quarantines and each["amount"] < 0 and not (is_keyed and each["op"] == "D")
        }
        absent = dict.fromkeys(EVENT.keys() - columns.keys())
        self.expected.table.take([each | absent for each in events if each["seq"] not in rejected])
        self.expected.rejected |= rejected
        # A batch is quarantined again only by a full refresh, or when it comes back with other columns.
        fresh = {(seq, repr(sorted(columns.items()))) for seq in rejected} - self.rejected_as
        self.most_copies.update(seq for seq, _ in fresh)
        self.rejected_as |= fresh

    # The checks.

    def check_rows(self):
        assert_rows(self.table.scan(), _as_stored(self.expected.table.rows, self.expected.columns))

    def check_quarantine(self):
        copies = Counter()
        if Path(f"{self.uri}_quarantine").exists():
            rows = open_table(f"{self.uri}_quarantine").scan()
            copies.update(rows.select(pl.coalesce(pl.selectors.ends_with("seq"))).collect().to_series())
        assert self.expected.rejected <= copies.keys()
        assert copies <= self.most_copies

    def refresh_view(self):
        def query(out):
            rows = out.select("shop", id=pl.col(self.name("id")).cast(pl.Int64), n=self.name("amount"))
            return rows.group_by("shop", "id").agg(
                total=pl.sum("n").cast(pl.Int64), rows=pl.len().cast(pl.Int64)
            )

        reading = dg.AssetIn(metadata=self.partitioning("partition_expr"))
        view = lake_view(name="totals", ins={"out": reading}, **self.options, **self.partitioning())(query)
        self.materialize(view, self.partitions(), dg.AssetSpec("out"))
        wanted = query(_as_stored(self.expected.table.rows, self.expected.columns))
        stored = self.pipeline.lake.table("totals").scan()
        assert_rows(stored.select(wanted.columns) if self.is_partitioned else stored, wanted)


def _as_stored(rows, columns):
    return pl.DataFrame(
        pl.Series(name, [row[column] for row in rows], EVENT.get(column, dtype)).cast(dtype)
        for column, (name, dtype) in columns.items()
    )


def _only_once(deliver):
    """A step delivers before its commit and after it."""
    calls = [lambda quarantine: None, deliver]
    return lambda quarantine: calls.pop()(quarantine)


def play(format, mode, seed, steps=14):
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, format, mode, seed)
        try:
            machine.play(steps)
        except BaseException as error:
            error.add_note(f"{format} {mode}, seed {seed}: {' '.join(machine.steps)}")
            raise


def main(count, first_seed=None):
    first, failures = random.randrange(10**9) if first_seed is None else first_seed, 0
    logging.disable(logging.WARNING)
    for seed in range(first, first + count):
        try:
            play(FORMATS[seed % len(FORMATS)], MODES[seed % len(MODES)], seed)
        except Exception:
            failures += 1
            traceback.print_exc()
    print(f"{count - failures} of {count} histories agree with the model, from the seed {first}.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
