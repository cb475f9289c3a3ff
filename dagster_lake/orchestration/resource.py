"""The lake: where its tables live, and how to reach them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import dagster as dg
from pydantic import Field

from dagster_lake.formats.registry import CATALOG_FORMAT, DEFAULT_FORMAT
from dagster_lake.model.errors import InputError, MissingFileError, TableNotFoundError, concerning
from dagster_lake.model.stored import StoredRecord
from dagster_lake.orchestration.options import TableOptions
from dagster_lake.storage.store import Store
from dagster_lake.table.access import Access
from dagster_lake.table.state_files import digest
from dagster_lake.table.table import Table


class _Signpost(StoredRecord):
    """Left under the root for an asset with a `uri`, so that its key alone finds it."""

    uri: str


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

    def __init__(self, **fields: Any) -> None:
        if isinstance(fields.get("root"), os.PathLike):
            fields["root"] = os.fspath(fields["root"])
        if fields.get("root") is None and fields.get("catalog") is None:
            raise InputError("A LakeResource needs a `root`, a `catalog`, or both.")
        super().__init__(**fields)

    def table(
        self, asset_key: str | Sequence[str] | dg.AssetKey | dg.AssetSpec | dg.AssetsDefinition
    ) -> Table:
        """The table of an asset, given as its key ("sales/orders") or its definition."""
        if isinstance(asset_key, dg.AssetsDefinition):
            asset_key = asset_key.get_asset_spec()
        if isinstance(asset_key, dg.AssetSpec):
            key, options = asset_key.key, TableOptions.of(asset_key.metadata)
        else:
            key = (
                dg.AssetKey.from_user_string(asset_key)
                if isinstance(asset_key, str)
                else dg.AssetKey.from_coercible(asset_key)
            )
            options = TableOptions.of({"uri": _signposted(self, key)})
        access = table_access(self, key, options)
        with concerning(access.name):
            if access.format.latest() is None:
                raise not_materialized(access, key)
        return Table(access)


def table_access(lake: LakeResource, key: dg.AssetKey, options: TableOptions) -> Access:
    default = DEFAULT_FORMAT if lake.catalog is None else CATALOG_FORMAT
    new_format = options.format or _resolved(lake.format or default)
    uri, storage_options = options.uri, _all_resolved(lake.storage_options)
    if uri is None and lake.root is not None:
        if any(part in {"", ".", ".."} or {"/", "\\"} & set(part) for part in key.path):
            raise InputError(
                f"the asset key {key.path} cannot be a path under the root. Give the asset a `uri`."
            )
        uri = "/".join([_resolved(lake.root).rstrip("/"), *key.path])
    if lake.catalog is not None and options.uri is None:
        location = uri and Store(uri, storage_options).url
        listed = Access.in_catalog(_all_resolved(lake.catalog), key.path, storage_options, location)
        # `lake.table(key)` does not know the asset's format, so a table that exists decides.
        if listed.format.latest() is not None or (
            new_format == CATALOG_FORMAT
            and (uri is None or Access.at(uri, storage_options).format.latest() is None)
        ):
            return _of_format(listed, options.format)
    if uri is None:
        raise InputError(
            f"the catalog cannot hold a {new_format} table. Give the resource a `root` or the asset a `uri`.",
            key.to_user_string(),
        )
    return _of_format(Access.at(uri, storage_options, new_format), options.format)


def _of_format(access: Access, wanted: str | None) -> Access:
    if wanted not in (None, access.format.name):
        raise InputError(f"its format is {access.format.name}, not {wanted}. Change `format`.", access.name)
    return access


def lake_name(lake: LakeResource) -> str:
    """Tells apart the lakes that share a source."""
    if lake.root is not None:
        return Store(_resolved(lake.root), _all_resolved(lake.storage_options)).uri
    catalog = _all_resolved(lake.catalog or {})
    return f"the catalog {digest(repr([catalog.get(key) for key in ('name', 'uri', 'warehouse')])):x}"


def not_materialized(access: Access, key: dg.AssetKey) -> TableNotFoundError:
    return TableNotFoundError(
        f"it does not exist yet. Materialize the asset {key.to_user_string()}.", access.name
    )


def update_signpost(lake: LakeResource, key: dg.AssetKey, uri: str | None) -> None:
    if (signpost := _signpost(lake, key)) and _signposted(lake, key) != uri:
        store, path = signpost
        if uri:
            store.put(path, _Signpost(uri=uri).model_dump_json().encode())
        else:
            store.delete([path])


def _signposted(lake: LakeResource, key: dg.AssetKey) -> str | None:
    if signpost := _signpost(lake, key):
        store, path = signpost
        with suppress(MissingFileError):
            return _Signpost.parse(store.read(path), path).uri
    return None


def _signpost(lake: LakeResource, key: dg.AssetKey) -> tuple[Store, str] | None:
    if lake.root is None:
        return None
    store = Store(_resolved(lake.root), _all_resolved(lake.storage_options))
    return store, f"_lake/locations/{quote(key.to_user_string(), safe='')}.json"


def _all_resolved(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: _resolved(value) for name, value in settings.items()}


def _resolved(value: str) -> str:
    """Dagster resolves an EnvVar only within a run."""
    if not isinstance(value, dg.EnvVar):
        return value
    if (found := value.get_value()) is None:
        raise InputError(f"The lake needs the environment variable {value.env_var_name}. Set it.")
    return found
