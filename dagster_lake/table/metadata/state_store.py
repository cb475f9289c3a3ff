"""Read and write state files."""

import io
import json
import secrets
from collections.abc import Mapping

import polars as pl

from dagster_lake.model.errors import GapError, MissingFileError
from dagster_lake.model.state_paths import FORMER_SUFFIX, state_path
from dagster_lake.model.stored import FORMAT_VERSION, check_format_version
from dagster_lake.storage.store import Store

_VERSION_KEY, _NAMES_KEY = "dagster_lake.format_version", "dagster_lake.names"


def write_state(store: Store, entries: pl.DataFrame, names: Mapping[str, str] | None = None) -> int:
    """`names` are those of the table's columns, by their identities."""
    content = io.BytesIO()
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), _NAMES_KEY: json.dumps(names)}
    entries.write_parquet(content, statistics=False, metadata=metadata)
    return write_state_file(store, content.getvalue())


def write_state_file(store: Store, content: bytes) -> int:
    store.put(state_path(number := secrets.randbits(63)), content)
    return number


def read_state(store: Store, number: int) -> tuple[pl.DataFrame, Mapping[str, str] | None]:
    """The entries, and the names that were written with them."""
    path = state_path(number)
    try:
        try:
            content = store.read_immutable(path)
        except MissingFileError:
            content = store.read_immutable(state_path(number, FORMER_SUFFIX))
        metadata = pl.read_parquet_metadata(io.BytesIO(content))
        check_format_version(int(metadata[_VERSION_KEY]), path)
        return pl.read_parquet(content), json.loads(metadata.get(_NAMES_KEY, "null"))
    except (MissingFileError, pl.exceptions.PolarsError, KeyError, ValueError) as error:
        raise GapError(
            f"its state file {path} is missing or damaged. Put the file back from a backup. Or give up what "
            "it remembered: run the asset with the tag lake/full_refresh=true, or without Dagster call "
            "`table.overwrite(table.scan())`."
        ) from error
