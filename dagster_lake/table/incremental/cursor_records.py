"""The names under which cursors are stored: as records of the target, and as holders of the source."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from dagster_lake.model.commit import Records
from dagster_lake.model.state_paths import STATE
from dagster_lake.table.metadata.partition_scope import split_name

QUERY = "query"
"""The record of the query whose result the rows are."""

CURSOR, COMMIT, SCHEMA, START, KEYS = "cursor/", "commit/", "schema/", "start/", "keys/"


class StoredCursor(NamedTuple):
    input: str
    table_id: str
    version: int
    partition: str | None

    def holder(self, target: str) -> str:
        return holder_name(target, self.input, self.partition)


def cursors_in(records: Records) -> Iterator[StoredCursor]:
    for name, version in records.items():
        if name.startswith(CURSOR):
            plain, partition = split_name(name.removeprefix(CURSOR))
            input, _, table_id = plain.partition("/")
            yield StoredCursor(unquote(input), table_id, version, partition)


def consumer_of(holder: str) -> str | None:
    """The table whose cursor, or mirror, a hold is for."""
    found = re.fullmatch(r"(.*?) \((input .*|mirror)\)", holder, re.DOTALL)
    return found and found[1]


def holder_name(target: str, input: str, partition: str | None) -> str:
    return f"{target} (input {input}{'' if partition is None else f', partition {partition}'})"


def progress_in(records: Records) -> dict[str, int]:
    return {name: value for name, value in records.items() if name.startswith((CURSOR, QUERY))}


def refresh_records_in(records: Records) -> dict[str, int]:
    prefixes = (CURSOR, SCHEMA, START, KEYS, QUERY, STATE)
    return {name: value for name, value in records.items() if name.startswith(prefixes)}
