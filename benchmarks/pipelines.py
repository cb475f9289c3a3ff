"""Whole refreshes through `dg.materialize`."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import dagster as dg
import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import batch_for, built, parts, reset
from benchmarks.merge import saved
from benchmarks.peer_tick import dagster_delta
from benchmarks.soak import QUIET
from dagster_lake import Changes, LakeIOManager, LakeResource, create_table, lake_asset, lake_view, open_table
from tests.views import tpch as queries


def materialize(root, assets, **tags):
    dg.materialize(
        assets, QUIET, resources={"io_manager": LakeIOManager(lake=LakeResource(root=root))}, tags=tags
    )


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


def _rounded(rows):
    return sorted(rows.with_columns(pl.selectors.numeric().cast(pl.Float64).round_sig_figs(9)).rows())


def _inputs(query):
    return list(inspect.signature(getattr(queries, query)).parameters)


def refresh(clock, root, query, tags):
    assets = [lake_view(getattr(queries, query)), *map(dg.AssetSpec, _inputs(query))]
    with clock:
        materialize(root, assets, **tags)
    return _rounded(open_table(f"{root}/{query}").scan().collect())


def recompute(clock, plain, query):
    with clock:
        rows = getattr(queries, query)(
            *(pl.scan_parquet(f"{plain}/{name}.parquet") for name in _inputs(query))
        ).collect()
    return _rounded(rows)


def tpch(folder):
    """Orders and their lines are deleted, and as many come under new keys."""
    keys, plain = {"orders": "o_orderkey", "lineitem": "l_orderkey"}, folder / "tpch-plain"

    def build(root):
        program, tables = Path(sys.executable).with_name("tpchgen-cli"), "customer,orders,lineitem"
        subprocess.run([program, "parquet", "-s", "5", "--tables", tables, "--output-dir", plain], check=True)
        for name in tables.split(","):
            rows = pl.scan_parquet(plain / f"{name}.parquet")
            create_table(root / name, rows.collect_schema(), row_updates="merge_on_read").append(rows)
        materialize(
            root, [lake_view(queries.q1), lake_view(queries.q3), *map(dg.AssetSpec, tables.split(","))]
        )

    changes = {
        "0.1% oldest": lambda key: key <= 15_000,  # As the benchmark's own refresh functions do.
        "0.1% scattered": lambda key: key.hash() % 2_000 == 0,
        # Just under the shares at which a view with joins, and one without, gives up on the changes.
        "0.45% scattered": lambda key: key.hash() % 440 == 0,
        "14% scattered": lambda key: key.hash() % 14 == 0,
    }
    for share, is_changed in changes.items():
        root = built(folder, "tpch", build)
        for name, key in keys.items():
            table = open_table(root / name)
            moved = table.scan().filter(is_changed(pl.col(key))).with_columns(pl.col(key) + 10**8)
            table.delete(is_changed(pl.col(key)))
            table.append(moved)
            used = pl.exclude("^.*(comment|shipinstruct|clerk)$")
            table.scan().select(used).sink_parquet(plain / f"{name}.parquet")
        for query in ("q1", "q3"):

            def before(_, view=root / query):
                shutil.rmtree(view)
                shutil.copytree(folder / "tpch.kept" / view.name, view)

            contenders = {
                "ours": Contender(refresh, [root, query, {}]),
                "Polars": Contender(recompute, [plain, query]),
                "our full refresh": Contender(refresh, [root, query, {"lake/full_refresh": "true"}]),
            }
            contest(f"TPC-H {query}, {share}", contenders, before=before, warm_up=["ours"])


CASES = [tick, tpch]
