"""An asset that publishes a table in a second format."""

from typing import Any, Unpack

import dagster as dg
import polars as pl

from dagster_lake.formats.registry import can_list_foreign_files
from dagster_lake.model.errors import error_context
from dagster_lake.model.keyword_options import showing_options
from dagster_lake.model.table_metadata import COPY_OF
from dagster_lake.orchestration.assets.decorators import define_asset
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.dagster_arguments import AssetKeyLike, AssetName, StepArguments, key_of
from dagster_lake.orchestration.config.options import LocationOptions, PropertiesOption
from dagster_lake.orchestration.config.table_options import OPTION_NAMES, VIEW
from dagster_lake.orchestration.config.validation import refuse_options
from dagster_lake.orchestration.execution.commit import OwnRefresh
from dagster_lake.orchestration.execution.step_state import run_tags, state_of
from dagster_lake.orchestration.execution.target import own_target
from dagster_lake.table.api.snapshot import Snapshot
from dagster_lake.table.interop.mirror import refresh_mirror

_OWN_OPTIONS = {"format", "uri", "catalog_table", "table_properties"}


class MirrorOptions(LocationOptions, PropertiesOption, StepArguments):
    pass


@showing_options
def build_mirror_asset(
    source: AssetName, format: str, *, key: AssetKeyLike | None = None, **options: Unpack[MirrorOptions]
) -> dg.AssetsDefinition:
    """Define an asset whose read-only table lists the Parquet files of `source` in another format.

    No row is copied, except into Hudi, which can list no other table's files. There each run copies the rows
    that have changed. It also takes the arguments of `dg.asset`.

    Args:
        source: The asset of a Delta, Iceberg or Hudi copy-on-write table, or its key.
        format: "delta", "iceberg" or "hudi".
        key: By default the key of `source` with the format added, as in "orders_iceberg".

    Example::

        orders_iceberg = build_mirror_asset("orders", format="iceberg")
    """
    *prefix, name = (source_key := key_of(source)).path
    asset_key = dg.AssetKey([*prefix, f"{name}_{format}"]) if key is None else key_of(key)
    with error_context(asset_key.to_user_string()):
        refuse_options(
            options, [*OPTION_NAMES - _OWN_OPTIONS, "expect", "audits", "partitions_def"], "a mirror"
        )
        is_copy = not can_list_foreign_files(format)
    ins = {"source": dg.AssetIn(source_key)}
    if is_copy:
        options.setdefault(
            "description", f"The rows of `{source_key.to_user_string()}`, as a {format} table."
        )
        properties = options.get("table_properties") or {}
        options["table_properties"] = {**properties, COPY_OF: source_key.to_user_string()}
        # Trino, among others, does not read log files.
        arguments = dict(key=asset_key, format=format, ins=ins, row_updates="copy_on_write", **options)
        return define_asset(_copy, arguments, {VIEW: "auto"})

    def mirror(context: dg.AssetExecutionContext, source: Snapshot) -> Any:
        _, target = own_target(step := Step(context.op_execution_context))
        pinned, may_go_back = state_of(step).sources["source"], run_tags(step).asks_full_refresh(target.key)
        return OwnRefresh(
            lambda commit_options, _: refresh_mirror(
                target.handle, pinned, commit_options, may_go_back=may_go_back
            )
        )

    options.setdefault("description", f"The files of `{source_key.to_user_string()}`, as a {format} table.")
    return define_asset(mirror, dict(key=asset_key, format=format, ins=ins, **options))


def _copy(source: pl.LazyFrame) -> pl.LazyFrame:
    return source
