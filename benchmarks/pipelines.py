"""Whole refreshes through `dg.materialize`."""

import dagster as dg
import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import batch_for, built, parts, reset
from benchmarks.merge import saved
from benchmarks.peer_tick import dagster_delta
from benchmarks.soak import QUIET
from dagster_lake import Changes, LakeIOManager, LakeResource, lake_asset, lake_view, open_table


def materialize(root, assets):
    dg.materialize(assets, QUIET, resources={"io_manager": LakeIOManager(lake=LakeResource(root=root))})


def medallion(rows):
    @lake_asset(mode="append")
    def bronze():
        return rows

    @lake_asset(mode="merge", primary_key="id")
    def silver(bronze: Changes):
        return bronze.upserts

    @lake_view()
    def gold(silver: pl.LazyFrame):
        return silver.group_by("region").agg(pl.col("quantity").cast(pl.Int64).sum())

    return [bronze, silver, gold]


def our_tick(clock, root, batch):
    assets = medallion(pl.read_parquet(batch))
    with clock:
        materialize(root, assets)
    return f"{root}/gold"


def rows_at(uri):
    return sorted(open_table(uri).scan().collect().rows())


def tick(folder):
    def build_ours(root):
        for rows in parts(10_000_000):
            materialize(root, medallion(rows))

    def build_theirs(root):
        from deltalake import write_deltalake

        for rows in parts(10_000_000):
            for name in ("bronze", "silver"):
                write_deltalake(root / name, rows, mode="append")

    batch = saved(folder, "batch", batch_for(10_000_000))
    contenders = {
        "ours": Contender(our_tick, [built(folder, "tick", build_ours), batch]),
        "dagster-delta": Contender(
            dagster_delta, [built(folder, "their_tick", build_theirs), batch], "neighbours"
        ),
    }
    contest(
        "A whole tick",
        contenders,
        before=lambda label: reset(contenders[label].arguments[0]),
        check=rows_at,
        warm_up=list(contenders),
    )


CASES = [tick]
