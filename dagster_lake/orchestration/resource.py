"""The lake: where its tables live, and how to reach them."""

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import dagster as dg
from pydantic import Field

from dagster_lake.formats.registry import DEFAULT_FORMAT
from dagster_lake.model.errors import InputError, MissingFileError, TableNotFoundError, concerning
from dagster_lake.model.stored import StoredRecord
from dagster_lake.orchestration.options import TableOptions
from dagster_lake.storage.store import Store
from dagster_lake.table.access import Access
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

    root: str = Field(description="A table lives at <root>/<asset key parts>, unless its asset has a `uri`.")
    format: str = Field(DEFAULT_FORMAT, description="The format of new tables, unless their asset names one.")
    storage_options: dict[str, str] = Field({}, description="Passed to fsspec. Use EnvVar for secrets.")

    def __init__(self, **fields: Any) -> None:
        if isinstance(fields.get("root"), os.PathLike):
            fields["root"] = os.fspath(fields["root"])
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
        with concerning(access.uri):
            if access.format.latest() is None:
                raise not_materialized(access, key)
        return Table(access)


def table_access(lake: LakeResource, key: dg.AssetKey, options: TableOptions) -> Access:
    if options.uri is None and any(part in {"", ".", ".."} or {"/", "\\"} & set(part) for part in key.path):
        raise InputError(f"the asset key {key.path} cannot be a path under the root. Give the asset a `uri`.")
    uri = options.uri or "/".join([_resolved(lake.root).rstrip("/"), *key.path])
    access = Access.at(uri, _storage_options(lake), options.format or _resolved(lake.format))
    if options.format not in (None, access.format.name):
        raise InputError(
            f"it is a {access.format.name} table, not {options.format}. Change `format`.", access.uri
        )
    return access


def root_store(lake: LakeResource) -> Store:
    return Store(_resolved(lake.root), _storage_options(lake))


def not_materialized(access: Access, key: dg.AssetKey) -> TableNotFoundError:
    return TableNotFoundError(
        f"it does not exist yet. Materialize the asset {key.to_user_string()}.", access.uri
    )


def update_signpost(lake: LakeResource, key: dg.AssetKey, uri: str | None) -> None:
    if _signposted(lake, key) != uri:
        store, path = _signpost(lake, key)
        store.put(path, _Signpost(uri=uri).model_dump_json().encode()) if uri else store.delete([path])


def _signposted(lake: LakeResource, key: dg.AssetKey) -> str | None:
    store, path = _signpost(lake, key)
    try:
        return _Signpost.parse(store.read(path), path).uri
    except MissingFileError:
        return None


def _signpost(lake: LakeResource, key: dg.AssetKey) -> tuple[Store, str]:
    name = quote(key.to_user_string(), safe="")
    return root_store(lake), f"_lake/locations/{name}.json"


def _storage_options(lake: LakeResource) -> dict[str, str]:
    return {name: _resolved(value) for name, value in lake.storage_options.items()}


def _resolved(value: str) -> str:
    """Dagster resolves an EnvVar only within a run."""
    if not isinstance(value, dg.EnvVar):
        return value
    if (found := value.get_value()) is None:
        raise InputError(f"The lake needs the environment variable {value.env_var_name}. Set it.")
    return found
