"""State too large for a commit: immutable files, each named by a record whose name starts with `state/`."""

import hashlib
import io
import secrets

import polars as pl

from dagster_lake.model.commit import Records
from dagster_lake.model.errors import GapError, MissingFileError
from dagster_lake.model.stored import FORMAT_VERSION, check_format_version
from dagster_lake.storage.store import Store

STATE = "state/"
STATE_FOLDER = "_lake/state"

_VERSION_KEY = "dagster_lake.format_version"
# They are Parquet, but a reader that lists the table's folder takes any file of that suffix for data.
_SUFFIX, _FORMER_SUFFIX = ".state", ".parquet"


def write_state(store: Store, state: pl.DataFrame) -> int:
    number, content = secrets.randbits(63), io.BytesIO()
    state.write_parquet(content, statistics=False, metadata={_VERSION_KEY: str(FORMAT_VERSION)})
    store.put(state_path(number), content.getvalue())
    return number


def read_state(store: Store, number: int) -> pl.DataFrame:
    path = state_path(number)
    try:
        try:
            content = store.read(path)
        except MissingFileError:
            content = store.read(state_path(number, _FORMER_SUFFIX))
        check_format_version(int(pl.read_parquet_metadata(io.BytesIO(content))[_VERSION_KEY]), path)
        return pl.read_parquet(content)
    except (MissingFileError, pl.exceptions.PolarsError, KeyError) as error:
        raise GapError(
            f"its state file {path} is missing or damaged. Restore it, or rebuild the table."
        ) from error


def state_path(number: int, suffix: str = _SUFFIX) -> str:
    return f"{STATE_FOLDER}/{number:016x}{suffix}"


def state_paths(records: Records) -> set[str]:
    numbers = [number for name, number in records.items() if name.startswith(STATE)]
    return {state_path(number, suffix) for number in numbers for suffix in (_SUFFIX, _FORMER_SUFFIX)}


def digest(text: str) -> int:
    """Text as a number that fits a record."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
