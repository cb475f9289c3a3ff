"""The lake: where its tables live, and how to reach them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

import dagster as dg
import polars as pl

from dagster_lake.formats.registry import check_format
from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.keyword_options import options_of, showing_options
from dagster_lake.model.schema import listed
from dagster_lake.orchestration.compat.step import Step, current_step
from dagster_lake.orchestration.config.dagster_arguments import AssetName, key_of
from dagster_lake.orchestration.config.locations import AssetTable, Lookups, cache_at, check_apart, find_table
from dagster_lake.orchestration.config.migration import LAYOUTS
from dagster_lake.orchestration.config.options import InputOptions
from dagster_lake.orchestration.config.settings import Lake, LakePlace, Production
from dagster_lake.orchestration.config.validation import check_names, suggestion
from dagster_lake.orchestration.execution.inputs import Upstream, load_input
from dagster_lake.orchestration.execution.outputs import store_output
from dagster_lake.orchestration.execution.rollback import roll_back_assets
from dagster_lake.orchestration.execution.target import lookups_of, new_lookups
from dagster_lake.rollback.execution import RollbackResult
from dagster_lake.table.api.table import Table
from dagster_lake.table.frames.source import Frame
from dagster_lake.table.metadata.spec import check_row_updates
from dagster_lake.table.write.expectations import ExpectationValidator

_Form = TypeVar("_Form")


class LakeResource(dg.ConfigurableResource, Lake):  # type: ignore[type-arg]
    """A folder or bucket prefix of tables, one for each asset.

    Example::

        lake = LakeResource(root="lake")
        lake.table("orders").scan().head().collect()
    """

    if not TYPE_CHECKING:  # Type checkers derive the constructor from the fields.

        def __init__(self, **fields: Any) -> None:
            check_names(fields, type(self).model_fields, "LakeResource setting")
            fields |= {
                name: os.fspath(each) for name, each in fields.items() if isinstance(each, os.PathLike)
            }
            if type(fields.get("cache_size")) is int:
                fields["cache_size"] = str(fields["cache_size"])
            if fields.get("defer_to") is not None:
                fields["defer_to"] = _production(fields)
            _check_settings(fields)
            super().__init__(**fields)
            if self.defer_to and type(self.root) is type(self.defer_to.root) is str:  # Not an EnvVar.
                check_apart(self, self.defer_to)

    def table(self, asset_key: AssetName) -> Table:
        """Open the table of an asset.

        Args:
            asset_key: The asset, given as its key ("sales/orders") or its definition.

        Example::

            lake.table("orders").history()
        """
        table = self._asset_table(asset_key, step := current_step(), new_lookups(step))
        with error_context(table.handle.name):
            if table.handle.recent() is None:
                raise table.not_materialized()
        return Table(table.handle)

    @overload
    def load(self, asset_key: AssetName, **options: Unpack[InputOptions]) -> pl.LazyFrame: ...
    @overload
    def load(self, asset_key: AssetName, form: type[_Form], **options: Unpack[InputOptions]) -> _Form: ...
    @showing_options
    def load(self, asset_key: AssetName, form: Any = pl.LazyFrame, **options: Unpack[InputOptions]) -> Any:
        """Read an upstream asset as an input would be read: pinned, and limited to the run's partitions.

        It is for assets that name their upstream in `deps`, and takes the options of an input's metadata.

        Args:
            asset_key: The asset, given as its key ("sales/orders") or its definition.
            form: What an input would be annotated as, such as `pl.DataFrame` or `Changes`.

        Example::

            @dg.asset(deps=["orders"], metadata={"mode": "append"})
            def audit(lake: LakeResource) -> dg.MaterializeResult:
                return lake.store(lake.load("orders", Changes, changes="appends").upserts)
        """
        step = current_step()
        table = self._asset_table(asset_key, step, lookups_of(step))
        check_names(options, options_of(InputOptions), "input option")
        upstream = Upstream(table, *(step.partitions_read(table.key) if step else (None, None)))
        return load_input(self, step, upstream, table.key.to_user_string(), options, form, stores_itself=True)

    def store(self, rows: Frame, asset_key: AssetName | None = None) -> dg.MaterializeResult:  # type: ignore[type-arg]
        """Commit the running asset's rows exactly once, as the IO manager would.

        The table's options are those in the asset's metadata. Return the result from the asset's function.

        Args:
            rows: A Polars, Arrow, pandas or Spark frame.
            asset_key: In a `multi_asset`, the asset that the rows belong to.

        Example::

            @dg.asset(metadata={"mode": "append"})
            def greetings(lake: LakeResource) -> dg.MaterializeResult:
                return lake.store(pl.DataFrame({"text": ["hello"]}))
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
        metadata, data_version = store_output(self, step, spec, rows, 0, ExpectationValidator())
        return dg.MaterializeResult(
            asset_key=spec.key, metadata=metadata, data_version=dg.DataVersion(data_version)
        )

    def rollback(
        self,
        assets: Iterable[AssetName],
        *,
        before_run: str | None = None,
        to: datetime | str | None = None,
        exclude_files: bool | str | Sequence[str] = False,
        dry_run: bool = False,
    ) -> RollbackResult:
        """Take tables back to one consistent point, with their cursors, state and quarantined rows.

        All is checked before any table is changed. No history is deleted, and a rollback can be repeated.

        Args:
            assets: The tables, by their definitions or their keys.
            before_run: The id of the first run to undo.
            to: In place of `before_run`, a time. UTC unless it has a zone.
            exclude_files: The files that ingest assets must not load again, as paths or patterns. True stands
                for those of `before_run`, or for all since `to`.
            dry_run: Only report what would be done.

        Example::

            plan = lake.rollback(["orders"], to=datetime.now(UTC), dry_run=True)
            plan.tables, plan.left_out
        """
        return roll_back_assets(self, current_step(), assets, before_run, to, exclude_files, dry_run=dry_run)

    def _asset_table(self, asset: AssetName, step: Step | None, lookups: Lookups) -> AssetTable:
        key = key_of(asset)
        spec = asset.get_asset_spec() if isinstance(asset, dg.AssetsDefinition) else asset
        given = spec.metadata if isinstance(spec, dg.AssetSpec | dg.SourceAsset) else {}
        return find_table(self, key, given or (step.known_assets.metadata(key) if step else {}), lookups)


def _production(fields: Mapping[str, Any]) -> Production:
    given = fields["defer_to"]
    if not fields.get("root"):
        raise InputError("A LakeResource with `defer_to` writes only under its `root`. Give it one.")
    if isinstance(given, str):  # All else is as in this lake.
        given = {**{name: fields[name] for name in Production.model_fields if name in fields}, "root": given}
    elif isinstance(given, LakePlace):
        if getattr(given, "defer_to", None):
            raise InputError("`defer_to` is itself a development lake. Give it production.")
        given = {name: getattr(given, name) for name in Production.model_fields}
    elif not isinstance(given, Mapping):
        raise InputError(f"`defer_to` is a {type(given).__name__}. Give it a root, or a LakeResource.")
    check_names(given, Production.model_fields, "setting of `defer_to`")
    if not given.get("root") and not given.get("catalog"):
        raise InputError("`defer_to` names no place. Give it production's root, or its LakeResource.")
    return Production(**{name: value for name, value in given.items() if value is not None})


def _check_settings(fields: Mapping[str, Any]) -> None:
    if fields.get("root") is None and fields.get("catalog") is None:
        raise InputError("A LakeResource needs a `root`, a `catalog`, or both.")
    if type(fields.get("format")) is str:  # Not an EnvVar.
        check_format(fields["format"])
    if type(fields.get("row_updates")) is not dg.EnvVar:
        check_row_updates(fields.get("row_updates"))
    size = fields.get("cache_size", Lake().cache_size)
    if type(folder := fields.get("cache_dir")) is str and type(size) is str:
        cache_at(folder, size)
    if (layout := fields.get("layout")) not in (None, *LAYOUTS):
        raise InputError(
            f"There is no layout {layout!r}.{suggestion(layout, LAYOUTS)} Choose from {listed(LAYOUTS)}."
        )
    if layout == "dagster-iceberg" and fields.get("catalog") is None:
        raise InputError("The tables of dagster-iceberg are in a catalog. Give its settings as `catalog`.")
    if fields.get("namespace") and layout in (None, "dagster-polars"):
        raise InputError("`namespace` is for a `layout` that has one. Put it in `root` or in the asset keys.")
