"""Definitions for the daemon: silver and gold follow an outside table by their automation conditions."""

import os

import dagster as dg
import polars as pl

from dagster_lake import (
    Changes,
    LakeIOManager,
    LakeResource,
    build_lake_sensor,
    lake_asset,
    lake_source,
    lake_view,
    on_new_data,
)

assets, sources = [], []
for format in os.environ["LAKE_FORMATS"].split():
    sources.append(
        lake_source([format, "events"], uri=f"{os.environ['LAKE_ROOT']}/outside/{format}", group_name=format)
    )
    options = {
        "key_prefix": format,
        "group_name": format,
        "format": format,
        "automation_condition": on_new_data(),
    }

    @lake_asset(mode="append", **options)
    def silver(events: Changes):
        return events.upserts

    @lake_view(**options)
    def gold(silver):
        return silver.group_by("group").agg(pl.sum("v"))

    assets += [silver, gold]

lake = LakeResource(root=os.environ["LAKE_ROOT"])
defs = dg.Definitions(
    assets=[*sources, *assets],
    sensors=[
        build_lake_sensor(sources, minimum_interval_seconds=1),
        dg.AutomationConditionSensorDefinition(
            "automation",
            target="*",
            minimum_interval_seconds=1,
            default_status=dg.DefaultSensorStatus.RUNNING,
        ),
    ],
    resources={"lake": lake, "io_manager": LakeIOManager(lake=lake)},
    executor=dg.in_process_executor,
)
