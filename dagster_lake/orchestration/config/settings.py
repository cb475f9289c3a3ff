"""The settings of a lake, which the resource and the component share."""

from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from dagster_lake.storage.store import Location

if TYPE_CHECKING:
    _Root = Location
else:
    _Root = str  # Dagster's config has no paths, so the resource turns a path into text.


class Lake(BaseModel):
    root: _Root | None = Field(
        default=None,
        description="A folder or URL. A table lives at <root>/<asset key parts>, unless it has a `uri`.",
    )
    format: str | None = Field(
        default=None,
        description="The format of new tables whose asset names none: delta, iceberg or hudi. "
        "By default iceberg with a catalog, and otherwise delta.",
    )
    catalog: dict[str, str] | None = Field(default=None, description="The settings of a PyIceberg catalog.")
    storage_options: dict[str, str] = Field(default={}, description="Passed to fsspec.")
    spark_remote: str | None = Field(
        default=None, description="A Spark Connect URL. By default the active Spark session is used."
    )
    layout: str | None = Field(
        default=None, description="The name of another integration, to use its tables where it put them."
    )
    namespace: str | None = Field(
        default=None, description="With a `layout`: the schema or namespace that its IO manager had."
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


class PreviewSettings(BaseModel):
    preview_rows: int = Field(
        default=5, description="How many rows each materialization shows. 0 keeps rows out of Dagster."
    )
