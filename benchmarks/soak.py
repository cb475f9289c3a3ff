"""Hundreds of ticks of bronze, silver and gold, with maintenance and a consumer that lags behind."""

import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import dagster as dg
import numpy as np
import polars as pl

from dagster_lake import Changes, LakeIOManager, LakeResource, build_maintenance_defs, lake_asset, lake_view

KEYS, BATCH = 2_000, 400
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dataclass
class Report:
    seconds: list[float] = field(default_factory=list)
    """Of the processor, so that other work on the machine does not count."""
    files: list[int] = field(default_factory=list)
    """After each maintenance."""
    bytes: list[int] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    def ends(self):
        """The median seconds of the first and the last tenth of the ticks."""
        tenth = max(1, len(self.seconds) // 10)
        return statistics.median(self.seconds[:tenth]), statistics.median(self.seconds[-tenth:])

    def levels(self, values):
        """The peaks of the third and the last quarter."""
        return [int(part.max()) for part in np.array_split(values, 4)[2:]]

    def faults(self, *, timed=True, slack=1.1):
        grown = [
            f"the {name} grew from {earlier} to {later}"
            for name, values in (("files", self.files), ("bytes", self.bytes))
            for earlier, later in [self.levels(values)]
            if later > earlier * slack
        ]
        first, last = self.ends()
        return [*self.wrong, *grown, *(["the ticks slowed down"] if timed and last > 1.5 * first else [])]


def events_of(tick):
    random = np.random.default_rng(tick)
    return pl.DataFrame(
        {
            "id": random.integers(0, KEYS, BATCH),
            "op": random.choice(["U", "D"], BATCH, p=[0.9, 0.1]),
            "region": random.integers(0, 20, BATCH),
            "amount": random.integers(0, 1_000, BATCH),
            "at": tick * BATCH + np.arange(BATCH),
        }
    )


def totals(orders):
    return orders.group_by("region").agg(pl.col("amount").sum(), pl.len().cast(pl.Int64))


def expected_orders(ticks):
    events = pl.concat(map(events_of, range(ticks)))
    return events.unique("id", keep="last").remove(op="D")


def pipeline(tick):
    """`tick` gives the number of the tick that is running."""

    @lake_asset(mode="append")
    def bronze():
        return events_of(tick())

    appends = {"bronze": dg.AssetIn(metadata={"changes": "appends"})}

    @lake_asset(mode="merge", primary_key="id", sequence_by="at", delete_when="op = 'D'", ins=appends)
    def silver(bronze: Changes):
        return bronze.upserts

    @lake_view()
    def gold(silver: pl.LazyFrame):
        return totals(silver)

    return [bronze, silver, gold]


def soak(root, format, ticks, lag, maintenance_every):
    """Versions expire as soon as no hold needs them, so that minutes stand for years."""
    bronze, silver, gold = pipeline(lambda: tick)

    @lake_asset(mode="merge", primary_key="id")
    def laggard(silver: Changes):
        return silver.frame

    lake, tables = LakeResource(root=root, format=format), [bronze, silver, gold, laggard]
    maintenance = build_maintenance_defs(
        tables, "0 * * * *", older_than=timedelta(0), force=True, health_checks=False
    )
    jobs = [dg.define_asset_job("tick", tables[:3]), dg.define_asset_job("lag", [laggard])]
    resources = {"lake": lake, "io_manager": LakeIOManager(lake=lake)}
    defs = dg.Definitions.merge(dg.Definitions(tables, jobs=jobs, resources=resources), maintenance)
    jobs = {name: defs.resolve_job_def(name) for name in ("tick", "lag", maintenance.schedules[0].job_name)}
    report, versions, instance = Report(), [], dg.DagsterInstance.ephemeral()

    def run(job, **tags):
        result = jobs[job].execute_in_process(QUIET, instance, tags=tags)
        for event in result.get_asset_materialization_events():
            told = event.materialization.metadata
            if (
                tick
                and event.asset_key != bronze.key
                and told.get("lake/refresh") == dg.MetadataValue.text("full")
            ):
                report.wrong.append(f"{event.asset_key.to_user_string()} was rebuilt at tick {tick}")

    for tick in range(ticks):
        started = time.process_time()
        run("tick")
        report.seconds.append(time.process_time() - started)
        versions.append(lake.table(silver).version)
        if tick == 0 or tick > lag:
            run("lag", **{"lake/versions": f"silver={versions[max(0, tick - lag)]}"})
        if tick % maintenance_every == maintenance_every - 1:
            lake.table(bronze).delete(f"at < {(tick - maintenance_every) * BATCH}")
            run("lake_maintenance")
            sizes = [path.stat().st_size for path in Path(root).rglob("*") if path.is_file()]
            report.files.append(len(sizes))
            report.bytes.append(sum(sizes))
            instance.wipe()  # Dagster's own event log is not what is measured.

    for table, rows in ((gold, totals(expected_orders(ticks))), (laggard, expected_orders(ticks - lag))):
        stored = lake.table(table).scan().collect()
        if not stored.sort(pl.all()).equals(rows.select(stored.columns).sort(pl.all())):
            report.wrong.append(f"{table.key.to_user_string()} has the wrong rows")
    return report


def main():
    faults = []
    for format in sys.argv[1:] or ("delta", "iceberg", "hudi"):
        with tempfile.TemporaryDirectory() as folder:
            report = soak(folder, format, ticks=500, lag=100, maintenance_every=10)
        first, last = report.ends()
        print(
            f"{format:8} ticks {first:.3f} s, then {last:.3f} s ({last / first:.2f} times); "
            f"files {report.levels(report.files)}; bytes {report.levels(report.bytes)}",
            flush=True,
        )
        faults += [f"{format}: {fault}" for fault in report.faults()]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
