"""The lake: where its tables live, and how to reach them."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import dagster as dg
import polars as pl
from pydantic import Field

from dagster_lake.formats.registry import check_format
from dagster_lake.model.errors import InputError, concerning
from dagster_lake.model.schema import listed
from dagster_lake.orchestration.compat.step import Step, current_step
from dagster_lake.orchestration.config.locations import LOCATING_KEYS, AssetTable, asset_table, signposted
from dagster_lake.orchestration.config.migration import LAYOUTS
from dagster_lake.orchestration.config.options import InputOptions, check_names, suggestion
from dagster_lake.orchestration.execution.inputs import Upstream, load_input
from dagster_lake.orchestration.execution.outputs import store_output
from dagster_lake.table.api.table import Table
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.write.expectations import Gate

AssetName = str | Sequence[str] | dg.AssetKey | dg.AssetSpec | dg.AssetsDefinition | dg.SourceAsset

_Form = TypeVar("_Form")


class LakeResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """A folder or bucket prefix of tables, one for each asset.

    Example::

        lake = LakeResource(root="lake")
        lake.table("orders").scan().head().collect()
    """

    root: str | None = Field(
        None, description="A table lives at <root>/<asset key parts>, unless it has a `uri`."
    )
    format: str | None = Field(
        None, description="Of new tables whose asset names none. Iceberg with a catalog, else Delta."
    )
    catalog: dict[str, str] | None = Field(
        None, description="The settings of a PyIceberg catalog for Iceberg tables."
    )
    storage_options: dict[str, str] = Field({}, description="Passed to fsspec. Use EnvVar for secrets.")
    spark_remote: str | None = Field(None, description="A Spark Connect URL. By default the active session.")
    layout: str | None = Field(None, description="The integration whose tables to use where it put them.")
    namespace: str | None = Field(None, description="With a `layout`: its IO manager's schema or namespace.")

    def __init__(self, **fields: Any) -> None:
        check_names(fields, type(self).model_fields, "LakeResource setting")
        if isinstance(fields.get("root"), os.PathLike):
            fields["root"] = os.fspath(fields["root"])
        if fields.get("root") is None and fields.get("catalog") is None:
            raise InputError("A LakeResource needs a `root`, a `catalog`, or both.")
        if type(fields.get("format")) is str:  # Not an EnvVar.
            check_format(fields["format"])
        if (layout := fields.get("layout")) not in (None, *LAYOUTS):
            raise InputError(
                f"There is no layout {layout!r}.{suggestion(layout, LAYOUTS)} Choose from {listed(LAYOUTS)}."
            )
        if layout == "dagster-iceberg" and fields.get("catalog") is None:
            raise InputError(
                "The tables of dagster-iceberg are in a catalog. Give its settings as `catalog`."
            )
        if fields.get("namespace") and layout in (None, "dagster-polars"):
            raise InputError(
                "`namespace` is for a `layout` that has one. Put it in `root` or in the asset keys."
            )
        super().__init__(**fields)

    def table(self, asset_key: AssetName) -> Table:
        """The live table of an asset, given as its key ("sales/orders") or its definition."""
        table = self._asset_table(asset_key, current_step())
        with concerning(table.access.name):
            if table.access.format.latest() is None:
                raise table.not_materialized()
        return Table(table.access)

    @overload
    def load(self, asset_key: AssetName, **options: Any) -> pl.LazyFrame: ...
    @overload
    def load(self, asset_key: AssetName, form: type[_Form], **options: Any) -> _Form: ...
    def load(self, asset_key: AssetName, form: Any = pl.LazyFrame, **options: Any) -> Any:
        """What an input of that annotation would be: pinned, and limited to the run's partitions.

        It is for assets that name their upstream in `deps`, and takes the options of an input's metadata.

        Example::

            @dg.asset(deps=["orders"], metadata={"mode": "append"})
            def audit(lake: LakeResource) -> dg.MaterializeResult:
                return lake.store(lake.load("orders", Changes, changes="appends").upserts)
        """
        step = current_step()
        table = self._asset_table(asset_key, step)
        check_names(options, InputOptions.model_fields, "input option")
        upstream = Upstream(table, *(step.partitions_read(table.key) if step else (None, None)))
        return load_input(self, step, upstream, table.key.to_user_string(), options, form, stores_itself=True)

    def store(self, rows: Frame, asset_key: AssetName | None = None) -> dg.MaterializeResult:  # type: ignore[type-arg]
        """Commit the running asset's rows as the IO manager would, exactly once. Return the result.

        The table options are those in the asset's metadata. In a `multi_asset`, say which asset it is.
        """
        step = current_step()
        outputs = [
            each
            for each in (step.outputs() if step else ())
            if asset_key is None or each.key == key_of(asset_key)
        ]
        if step is None or len(outputs) != 1:
            raise InputError(
                "`store` commits one of the assets that the running step computes. "
                "Name it if there are several. To write any other table, use `lake.table`."
            )
        [spec] = outputs
        metadata, data_version = store_output(self, step, spec, rows, 0, Gate())
        return dg.MaterializeResult(
            asset_key=spec.key, metadata=metadata, data_version=dg.DataVersion(data_version)
        )

    def _asset_table(self, asset: AssetName, step: Step | None) -> AssetTable:
        key = key_of(asset)
        if isinstance(asset, dg.AssetsDefinition):
            return asset_table(self, key, asset.get_asset_spec().metadata)
        if isinstance(asset, dg.AssetSpec | dg.SourceAsset):
            return asset_table(self, key, asset.metadata)
        metadata = step.metadata_of(key) if step else {}
        is_located = any(
            name in metadata for name in LOCATING_KEYS if self.layout or name in ("uri", "catalog_table")
        )
        return asset_table(self, key, metadata if is_located else {**metadata, **signposted(self, key)})


def key_of(asset: AssetName) -> dg.AssetKey:
    if isinstance(asset, dg.AssetsDefinition | dg.AssetSpec | dg.SourceAsset):
        return asset.key
    return (
        dg.AssetKey.from_user_string(asset) if isinstance(asset, str) else dg.AssetKey.from_coercible(asset)
    )
