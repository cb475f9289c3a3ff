"""The tables of TPC-H, and the ways in which they change."""

import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl

from benchmarks.data import built
from dagster_lake import create_table, open_table

KEYS = {
    "customer": ["c_custkey"],
    "lineitem": ["l_orderkey", "l_linenumber"],
    "nation": ["n_nationkey"],
    "orders": ["o_orderkey"],
    "part": ["p_partkey"],
    "partsupp": ["ps_partkey", "ps_suppkey"],
    "region": ["r_regionkey"],
    "supplier": ["s_suppkey"],
}
_CENT = pl.lit(1).cast(pl.Decimal(15, 2)) / 100
_UPDATES = {
    "orders": {
        "o_totalprice": pl.col("o_totalprice") + _CENT,
        "o_orderdate": pl.col("o_orderdate").dt.offset_by("1d"),
    },
    "lineitem": {
        "l_extendedprice": pl.col("l_extendedprice") + _CENT,
        "l_receiptdate": pl.col("l_receiptdate").dt.offset_by("1d"),
    },
}


def tpch_lake(folder, scale):
    def build(root):
        plain, program = folder / "tpch-plain", Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([program, "parquet", "-s", str(scale), "--output-dir", plain], check=True)
        for name, key in KEYS.items():
            rows = pl.scan_parquet(plain / f"{name}.parquet")
            create_table(
                root / name, rows.collect_schema(), "delta", key, row_updates="merge_on_read"
            ).append(rows)
        shutil.rmtree(plain)

    return built(folder, f"tpch-{scale}", build)


def _facts(root):
    return [(open_table(root / name), pl.col(KEYS[name][0]), _UPDATES[name]) for name in _UPDATES]


def _merge(table, rows):
    table.merge(rows.cast(dict(table.scan().collect_schema())))


def newest(root, count, tick):
    """`count` new orders with their lines, and a fifth as many updates among the newest `10 * count`."""
    keys = open_table(root / "orders").scan().select("o_orderkey").top_k(10 * count, by="o_orderkey")
    keys = keys.collect().to_series().sort()
    copied, updated = keys.head(count), keys.sample(count // 5, seed=tick)
    for table, key, updates in _facts(root):
        new = table.scan().filter(key.is_between(copied[0], copied[-1]))
        changed = table.scan().filter(key >= keys[0], key.is_in(updated.implode())).with_columns(**updates)
        _merge(
            table,
            pl.concat([new.with_columns(key + keys[-1] + 1 - keys[0]), changed], how="vertical_relaxed"),
        )


def scattered(root, share, tick):
    """Of that share of the orders, with their lines, three quarters are updated and a quarter is deleted."""
    for table, key, updates in _facts(root):
        lot = key.hash(tick) % 1_000_000 / 1_000_000 / share
        _merge(table, table.scan().filter(lot < 0.75).with_columns(**updates))
        table.delete((lot >= 0.75) & (lot < 1))


def dimensions(root, count, tick):
    """That many customers and parts each take the values of another."""
    for name in ("customer", "part"):
        table, key = open_table(root / name), KEYS[name][0]
        rows = table.scan().collect().sample(count, seed=tick)
        _merge(table, rows.with_columns(pl.col(key).reverse()).lazy())
