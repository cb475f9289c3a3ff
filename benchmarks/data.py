"""Seeded rows of 8 columns, and tables of them."""

import os
import shutil

import numpy as np
import polars as pl

from dagster_lake import create_table, open_table

ROWS_A_FILE = 1_000_000


def rows_for(ids, seed=0):
    random, count = np.random.default_rng([seed, int(ids[0])]), len(ids)
    return pl.DataFrame(
        {
            "id": ids,
            "customer": random.integers(0, 1_000_000, count),
            "quantity": random.integers(1, 50, count, dtype=np.int32),
            "price": random.random(count) * 100,
            "discount": random.random(count),
            "region": random.integers(0, 25, count),
            "status": random.integers(0, 5, count),
            "updated_at": random.integers(1_700_000_000, 1_730_000_000, count) * 1_000_000,
        }
    ).with_columns(
        pl.format("region-{}", "region").alias("region"),
        pl.format("status-{}", "status").alias("status"),
        pl.col("updated_at").cast(pl.Datetime("us", "UTC")),
    )


def parts(total, size=ROWS_A_FILE):
    return (rows_for(np.arange(start, min(total, start + size))) for start in range(0, total, size))


def batch_for(total, among=None):
    """8,000 updates of random keys among the last ones, and 2,000 inserts."""
    updated = total - 1 - np.random.default_rng(1).choice(among or total, 8_000, replace=False)
    return rows_for(np.concatenate([updated, np.arange(total, total + 2_000)]), seed=1)


def digest(rows):
    return rows.select(pl.len(), pl.struct(pl.all()).hash().sum()).collect(engine="streaming").row(0)


SCHEMA = rows_for(np.arange(1)).schema


def built(folder, name, build):
    """A table that is made once. Iceberg records its place, so it is made where it will be used."""
    kept, uri = folder / f"{name}.kept", folder / name
    if not kept.exists():
        shutil.rmtree(uri, ignore_errors=True)
        build(uri)
        uri.rename(kept)
    return reset(uri)


def reset(uri):
    shutil.rmtree(uri, ignore_errors=True)
    shutil.copytree(f"{uri}.kept", uri, copy_function=os.link)
    return uri


def base_table(folder, format, total=10_000_000):
    def build(uri):
        table = create_table(uri, SCHEMA, format, "id")
        for rows in parts(total):
            table.append(rows)

    return built(folder, f"{format}-{total}", build)


def digest_at(uri):
    return digest(open_table(uri).scan().select(SCHEMA.names()))
