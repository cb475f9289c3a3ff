"""Merges: against the peers, as the table grows, and in shapes that could hide a cliff."""

import tempfile
from functools import cache

import numpy as np
import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import base_table, batch_for, built, digest_at, parts, reset
from dagster_lake import create_table, open_table

FORMATS = ("delta", "iceberg", "hudi")


def ours(clock, uri, batch):
    rows = pl.read_parquet(batch)
    with clock:
        open_table(uri).merge(rows)
    return uri


def ours_counted(clock, uri, batch):
    rows = pl.read_parquet(batch)
    with clock:
        result = open_table(uri).merge(rows)
    return result.rows_updated, result.rows_inserted


def deltalake_merge(clock, uri, batch):
    from deltalake import DeltaTable

    rows = pl.read_parquet(batch)
    with clock:
        merge = DeltaTable(uri).merge(
            rows, "t.id = s.id", source_alias="s", target_alias="t", streamed_exec=False
        )
        return merge.when_matched_update_all().when_not_matched_insert_all().execute()


def deltalake(clock, uri, batch):
    deltalake_merge(clock, uri, batch)
    return uri


def deltalake_counted(clock, uri, batch):
    counts = deltalake_merge(clock, uri, batch)
    return counts["num_target_rows_updated"], counts["num_target_rows_inserted"]


def pyiceberg(clock, uri, batch):
    from pyiceberg.catalog import load_catalog
    from pyiceberg.table import StaticTable

    with tempfile.TemporaryDirectory() as folder:
        catalog = load_catalog(type="sql", uri=f"sqlite:///{folder}/catalog.db")
        catalog.create_namespace("bench")
        table = catalog.register_table("bench.t", StaticTable.from_metadata(uri).metadata_location)
        rows = pl.read_parquet(batch).to_arrow().cast(table.schema().as_arrow())
        with clock:
            table.upsert(rows, join_cols=["id"])
    return table.metadata_location


@cache
def sail_session():
    from pysail.spark import SparkConnectServer
    from pyspark.sql import SparkSession

    server = SparkConnectServer(ip="127.0.0.1")
    server.start()
    return server, SparkSession.builder.remote(f"sc://127.0.0.1:{server.listening_address[1]}").getOrCreate()


def sail(clock, uri, batch, format):
    _, spark = sail_session()
    spark.read.parquet(batch).createOrReplaceTempView("s")
    spark.sql("DROP TABLE IF EXISTS t").collect()
    spark.sql(f"CREATE TABLE t USING {format} LOCATION 'file://{uri}'").collect()
    with clock:
        spark.sql(
            "MERGE INTO t USING s ON t.id = s.id "
            "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        ).collect()
    return uri


def saved(folder, name, rows):
    rows.write_parquet(path := folder / f"{name}.parquet")
    return path


def merge_contest(name, contenders, **options):
    def before(label):
        reset(contenders[label].arguments[0])

    quick = [
        label
        for label, each in contenders.items()
        if each.function not in (deltalake, deltalake_counted, pyiceberg)
    ]
    contest(name, contenders, before=before, warm_up=quick, **options)


def scattered(folder):
    batch = saved(folder, "batch", batch_for(10_000_000))
    delta, iceberg, hudi = (base_table(folder, each) for each in FORMATS)
    on_delta = {
        "ours": Contender(ours, [delta, batch]),
        "deltalake": Contender(deltalake, [delta, batch]),
        "Sail": Contender(sail, [delta, batch, "delta"], "sail"),
        "ours on Hudi": Contender(ours, [hudi, batch]),
    }
    on_iceberg = {
        "ours": Contender(ours, [iceberg, batch]),
        "PyIceberg": Contender(pyiceberg, [iceberg, batch]),
        "Sail": Contender(sail, [iceberg, batch, "iceberg"], "sail"),
    }
    merge_contest("Merge, Delta", on_delta, check=digest_at)
    merge_contest("Merge, Iceberg", on_iceberg, check=digest_at)


def recent(folder):
    contenders = {
        f"{total // 10**6} million": Contender(
            ours_counted,
            [base_table(folder, "delta", total), saved(folder, f"recent-{total}", batch_for(total, 10**6))],
        )
        for total in (10_000_000, 100_000_000)
    }
    merge_contest("Merge, recent keys", contenders, rounds=7)


def uuid_rows(ids):
    number = pl.col("number")
    text = pl.concat_str(
        number.hash(seed).reinterpret(dtype=pl.Int64).abs().cast(pl.String).str.zfill(19).str.tail(16)
        for seed in (1, 2)
    )
    key = pl.concat_str(
        (text.str.slice(at, n) for at, n in ((0, 8), (8, 4), (12, 4), (16, 4), (20, 12))), separator="-"
    )
    return pl.DataFrame({"number": ids}).select(id=key, number=number)


def random_keys(folder):
    def table(total, key_index):
        def build(uri):
            made = create_table(uri, uuid_rows([0]).schema, primary_key="id")
            for start in range(0, total, 10**6):
                made.append(uuid_rows(np.arange(start, start + 10**6)))
            made.set_layout(key_index=key_index)

        batch = uuid_rows(np.random.default_rng(0).choice(total, 100, replace=False))
        return [built(folder, f"uuid-{total}-{key_index}", build), saved(folder, f"uuids-{total}", batch)]

    contenders = {
        "10 million": Contender(ours_counted, table(10**7, True)),
        "100 million": Contender(ours_counted, table(10**8, True)),
        "10 million, no index": Contender(ours_counted, table(10**7, False)),
    }
    merge_contest("Merge, 100 UUID keys", contenders, rounds=5)


def shapes(folder):
    """A million rows and a batch of 10,000."""
    forms = {
        "plain": (lambda rows: rows, {"primary_key": "id"}),
        "200 columns": (
            lambda rows: rows.with_columns((pl.col("quantity") + n).alias(f"c{n}") for n in range(192)),
            {"primary_key": "id"},
        ),
        "two text keys": (
            lambda rows: rows.with_columns(
                tenant=pl.format("tenant-{}", pl.col("id") % 50), id=pl.format("order-{}", pl.col("id") // 50)
            ),
            {"primary_key": ["tenant", "id"]},
        ),
        "5,000 partitions": (
            lambda rows: rows.with_columns(part=pl.col("id") // 200 % 5_000),
            {"primary_key": "id", "partition_by": "part"},
        ),
    }
    contenders = {}
    for number, (label, (form, options)) in enumerate(forms.items()):

        def build(uri, form=form, options=options):
            rows = form(next(parts(10**6)))
            create_table(uri, rows.schema, **options).append(rows)

        arguments = [
            built(folder, f"shape-{number}", build),
            saved(folder, f"shape-{number}", form(batch_for(10**6))),
        ]
        contenders[label] = Contender(ours_counted, arguments)
    contenders["the same, deltalake"] = Contender(deltalake_counted, arguments)
    merge_contest("Merge, shapes", contenders, rounds=1)


CASES = [scattered, recent, random_keys, shapes]
