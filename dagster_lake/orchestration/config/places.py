"""The names that an asset's table takes up, worked out without a request to storage."""

import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import dagster as dg

from dagster_lake.orchestration.config import migration
from dagster_lake.orchestration.config.locations import (
    default_format,
    folder_name,
    formats_in_catalog,
    place_options,
    quarantine_key,
    uri_under_root,
)
from dagster_lake.orchestration.config.settings import Lake
from dagster_lake.orchestration.config.validation import plain_values
from dagster_lake.table.write.quarantine import QUARANTINE_SUFFIX


class Place(NamedTuple):
    kind: Literal["folder", "URL", "catalog table", "key"]
    name: str
    within: str
    """The parent folder or the namespace."""

    def is_same_as(self, other: "Place") -> bool:
        if self.kind == other.kind == "folder" and self.name == other.name:
            return os.path.realpath(self.within) == os.path.realpath(other.within)
        return self == other


def table_places(lake: Lake, key: dg.AssetKey, metadata: Mapping[str, Any]) -> list[Place]:
    """The key is one too, since it alone must find the table."""
    options, own = place_options(lake, metadata), Place("key", key.to_user_string(), "")
    if "uri" in options:
        return [own, _at(str(options["uri"]))]
    if "catalog_table" in options:
        return [own, _in_catalog(str(options["catalog_table"]).split("."))]
    path = migration.table_path(lake.layout, lake.namespace, key, options)
    places = [own, _at(uri)] if (uri := uri_under_root(lake, path)) else [own]
    format = plain_values(metadata).get("format") or default_format(lake)
    if format in formats_in_catalog(lake):
        places.append(_in_catalog(path))
    return places


def quarantine_places(lake: Lake, key: dg.AssetKey, metadata: Mapping[str, Any]) -> list[Place]:
    if not place_options(lake, metadata):
        return table_places(lake, quarantine_key(key), metadata)
    return [each._replace(name=each.name + QUARANTINE_SUFFIX) for each in table_places(lake, key, metadata)]


def _at(uri: str) -> Place:
    protocol, _, path = uri.rpartition("://")
    if protocol in ("", "file", "local"):
        within, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
        return Place("folder", name, within)
    within, _, name = folder_name(uri).removesuffix("/").rpartition("/")
    return Place("URL", name, within)


def _in_catalog(path: list[str]) -> Place:
    return Place("catalog table", path[-1], ".".join(path[:-1]) or "default")
