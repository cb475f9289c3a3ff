"""A tick with dagster-delta, which runs beside another Dagster than ours."""

import dagster as dg
import polars as pl


def dagster_delta(clock, root, batch):
    """It has no change feed, so silver is simply handed the new rows."""
    from dagster_delta import DeltaLakePolarsIOManager, LocalConfig, MergeConfig, MergeType, WriteMode

    rows = pl.read_parquet(batch)

    def manager(**options):
        return DeltaLakePolarsIOManager(
            root_uri=f"{root}/..", schema=root.rpartition("/")[2], storage_options=LocalConfig(), **options
        )

    @dg.asset(io_manager_key="append")
    def bronze() -> pl.DataFrame:
        return rows

    @dg.asset(io_manager_key="merge", deps=[bronze])
    def silver() -> pl.DataFrame:
        return rows

    @dg.asset
    def gold(silver: pl.LazyFrame) -> pl.DataFrame:
        return silver.group_by("region").agg(pl.col("quantity").cast(pl.Int64).sum()).collect()

    upsert = MergeConfig(
        merge_type=MergeType.upsert, predicate="s.id = t.id", source_alias="s", target_alias="t"
    )
    resources = {
        "append": manager(mode=WriteMode.append),
        "merge": manager(mode=WriteMode.merge, merge_config=upsert),
        "io_manager": manager(),
    }
    with clock:
        dg.materialize(
            [bronze, silver, gold],
            {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
            resources=resources,
        )
    return f"{root}/gold"
