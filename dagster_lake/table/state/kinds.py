"""The kinds of state. They differ only in what is declared here."""

from dataclasses import dataclass

from dagster_lake.model.state_paths import STATE


@dataclass(frozen=True)
class StateKind:
    record: str
    """The name of its record, or how the names of its records start."""
    has_table_columns: bool = False
    """Whether its columns, but for our own, are the table's. They then follow renames, drops and new types,
    and an overwrite with a condition takes the entries that meet it."""
    outlives_overwrite: bool = False
    """Whether it stays when all rows are replaced by hand, provided that there are new ones."""
    outlives_rows: bool = False
    """Whether it stays as it is whatever becomes of the rows, even in a restore."""


TOMBSTONES = StateKind(f"{STATE}tombstones/", has_table_columns=True)
EVENTS = StateKind(f"{STATE}events", has_table_columns=True)
OUTBOX = StateKind(f"{STATE}quarantine/", outlives_rows=True)
FILE_LOG = StateKind(f"{STATE}landed", outlives_overwrite=True)
GROUPS = StateKind(f"{STATE}groups")
POSITION = StateKind(f"{STATE}position", outlives_overwrite=True)
"""The value of a `Cursor`."""

KEY_NAMES = "_lake_key_names"
"""A column of state that lists columns of the table."""
FIRST_PARTITION, LAST_PARTITION = "_lake_first_partition", "_lake_last_partition"
"""Columns of state that tell the partitions of the run which made an entry."""


def kind_of(record: str) -> StateKind:
    kinds = TOMBSTONES, EVENTS, OUTBOX, FILE_LOG, GROUPS, POSITION
    return next((kind for kind in kinds if record.startswith(kind.record)), StateKind(record))
