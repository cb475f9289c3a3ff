"""An asset that publishes a table in a second format."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from dagster_lake.model.errors import concerning
from dagster_lake.orchestration.assets.decorators import lake_asset
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.options import OPTION_NAMES, refuse_options
from dagster_lake.orchestration.config.tags import RunTags
from dagster_lake.orchestration.execution.commit import OwnRefresh
from dagster_lake.orchestration.execution.step_state import state_of
from dagster_lake.orchestration.execution.target import own_target
from dagster_lake.orchestration.resources.resource import AssetName, key_of
from dagster_lake.table.api.snapshot import Snapshot
from dagster_lake.table.interop.mirror import refresh_mirror

_OWN_OPTIONS = {"format", "uri", "catalog_table", "table_properties"}


def build_mirror_asset(
    source: AssetName, format: str, *, key: str | Sequence[str] | dg.AssetKey | None = None, **arguments: Any
) -> dg.AssetsDefinition:
    """An asset whose read-only table lists the Parquet files of `source` in another format.

    Other arguments are those of `dg.asset`, and `uri`, `catalog_table` and `table_properties`.

    Args:
        source: The asset of a Delta, Iceberg or Hudi copy-on-write table, or its key.
        format: "delta" or "iceberg".
        key: By default the source's, with the format added, as in "orders_iceberg".

    Example::

        orders_iceberg = build_mirror_asset(orders, format="iceberg")
    """
    *prefix, name = (source_key := key_of(source)).path
    asset_key = dg.AssetKey([*prefix, f"{name}_{format}"]) if key is None else key_of(key)
    with concerning(asset_key.to_user_string()):
        refuse_options(arguments, [*OPTION_NAMES - _OWN_OPTIONS, "expect", "partitions_def"], "a mirror")

    def mirror(context: dg.AssetExecutionContext, source: Snapshot) -> Any:
        _, target = own_target(step := Step(context.op_execution_context))
        pinned, may_go_back = state_of(step).sources["source"], RunTags.of(context.run.tags).full_refresh
        return OwnRefresh(
            lambda terms, _: refresh_mirror(target.access, pinned, terms, may_go_back=may_go_back)
        )

    arguments.setdefault("description", f"The files of `{source_key.to_user_string()}`, as a {format} table.")
    ins = {"source": dg.AssetIn(source_key)}
    return lake_asset(mirror, key=asset_key, format=format, ins=ins, **arguments)
