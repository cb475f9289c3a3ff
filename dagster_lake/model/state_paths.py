"""State too large for a commit: immutable files, each named by a record whose name starts with `state/`."""

from dagster_lake.model.commit import Records

STATE = "state/"
STATE_FOLDER = "_lake/state"

# They are Parquet, but a reader that lists the table's folder takes any file of that suffix for data.
_SUFFIX, FORMER_SUFFIX = ".state", ".parquet"


def state_path(number: int, suffix: str = _SUFFIX) -> str:
    return f"{STATE_FOLDER}/{number:016x}{suffix}"


def state_paths(records: Records) -> set[str]:
    numbers = [number for name, number in records.items() if name.startswith(STATE)]
    return {state_path(number, suffix) for number in numbers for suffix in (_SUFFIX, FORMER_SUFFIX)}
