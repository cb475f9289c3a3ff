"""Run as a program: writes two partitions and a plain table with each of the other integrations."""

import sys
from datetime import date

import dagster as dg
import polars as pl
import pyarrow as pa


def manager(layout, root):
    if layout == "dagster-deltalake":
        from dagster_deltalake import DeltaLakePyarrowIOManager, LocalConfig

        return DeltaLakePyarrowIOManager(root_uri=root, storage_options=LocalConfig())
    if layout == "dagster-delta":
        from dagster_delta import DeltaLakePyarrowIOManager, LocalConfig

        return DeltaLakePyarrowIOManager(root_uri=root, storage_options=LocalConfig(), schema="marts")
    if layout == "dagster-polars":
        from dagster_polars import PolarsDeltaIOManager

        return PolarsDeltaIOManager(base_dir=root)
    from dagster_iceberg.config import IcebergCatalogConfig
    from dagster_iceberg.io_manager.arrow import PyArrowIcebergIOManager
    from pyiceberg.catalog import load_catalog

    for namespace in ("marts", "audit"):
        load_catalog("main", **catalog(root)).create_namespace(namespace)
    return PyArrowIcebergIOManager(
        name="main", config=IcebergCatalogConfig(properties=catalog(root)), namespace="marts"
    )


def catalog(root):
    return {"type": "sql", "uri": f"sqlite:///{root}/catalog.db", "warehouse": f"file://{root}"}


def assets(layout, value):
    """The same definitions serve before and after the switch."""
    is_polars = layout == "dagster-polars"
    form = pl.DataFrame if is_polars else pa.Table

    @dg.asset(
        key=["eu", "shop", "orders"],
        partitions_def=dg.DailyPartitionsDefinition("2024-01-01", "2024-02-01"),
        metadata={"partition_by" if is_polars else "partition_expr": "day"},
    )
    def orders(context) -> form:
        rows = pl.DataFrame({"day": [date.fromisoformat(context.partition_key)], "v": value})
        return rows if is_polars else rows.to_arrow()

    @dg.asset(metadata={"schema": "audit", "root_name": "renamed"})
    def log() -> form:
        rows = pl.DataFrame({"v": [value]})
        return rows if is_polars else rows.to_arrow()

    return orders, log


if __name__ == "__main__":
    for layout, root in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        resources = {"io_manager": manager(layout, root)}
        orders, log = assets(layout, "theirs")
        dg.materialize([log], resources=resources)
        for day in ("2024-01-01", "2024-01-02"):
            dg.materialize([orders], resources=resources, partition_key=day)
