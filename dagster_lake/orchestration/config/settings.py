"""The settings of a lake, which the resource and the component share."""

from typing import TYPE_CHECKING

import dagster as dg
from pydantic import BaseModel, Field

from dagster_lake.storage.location import Location

if TYPE_CHECKING:
    _Root = Location
else:
    _Root = str  # Dagster's config has no paths, so the resource turns a path into text.


class LakePlace(BaseModel):
    """Where a lake's tables are, and how they are reached."""

    root: _Root | None = Field(
        default=None,
        description="A folder or URL. A table lives at <root>/<asset key parts>, unless it has a `uri`.",
    )
    format: str | None = Field(
        default=None,
        description="The format of new tables whose asset names none: delta, iceberg or hudi. "
        "By default iceberg with a PyIceberg catalog, and otherwise delta.",
    )
    catalog: dict[str, str] | None = Field(
        default=None, description="The settings of a PyIceberg catalog, or of Unity Catalog."
    )
    storage_options: dict[str, str] = Field(default={}, description="Passed to fsspec.")
    layout: str | None = Field(
        default=None, description="The name of another integration, to use its tables where it put them."
    )
    namespace: str | None = Field(
        default=None, description="With a `layout`: the schema or namespace that its IO manager had."
    )


class Production(dg.Config, LakePlace):
    """The lake that a development lake defers to."""


if TYPE_CHECKING:
    _Production = Location | LakePlace
else:
    _Production = Production  # The resource turns a root, or another resource, into that.


class Lake(LakePlace):
    defer_to: _Production | None = Field(
        default=None,
        description="Makes this a development lake, which writes only under its root, and reads the tables "
        "that it lacks from that root or LakeResource.",
    )
    row_updates: str | None = Field(
        default=None,
        description="How the stored rows of new tables are changed, unless their asset says: "
        "merge_on_read or copy_on_write. By default it depends on the table.",
    )
    spark_remote: str | None = Field(
        default=None, description="A Spark Connect URL. By default the active Spark session is used."
    )
    cache_dir: _Root | None = Field(
        default=None,
        description="A local folder for copies of the tables' columns and metadata, which speed up lookups. "
        "By default nothing is copied.",
    )
    cache_size: str = Field(
        default="10 GiB",
        coerce_numbers_to_str=True,
        description="The most that `cache_dir` holds, such as 500 MiB.",
    )


class ReadOnlyLake(Lake):
    """Production, as a development lake sees it."""


def production_of(lake: Lake) -> ReadOnlyLake | None:
    if (place := lake.defer_to) is None:
        return None
    assert isinstance(place, LakePlace)
    return ReadOnlyLake.model_construct(**dict(place), cache_dir=lake.cache_dir, cache_size=lake.cache_size)


class PreviewSettings(BaseModel):
    preview_rows: int = Field(
        default=5, description="How many rows each materialization shows. 0 keeps rows out of Dagster."
    )
