"""What a table is, apart from its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

MIRROR_OF = "lake.mirrorOf"
"""The property of a table whose data files are another's."""
COPY_OF = "lake.copyOf"
"""The property of a mirror that has files of its own."""


@dataclass(frozen=True, eq=False)
class TableMetadata:
    schema: pa.Schema
    partition_by: tuple[str, ...] = ()
    primary_key: tuple[str, ...] = ()
    sort_by: tuple[str, ...] = ()
    merge_on_read: bool = False
    properties: Mapping[str, str] = field(default_factory=dict)
    constraints: Mapping[str, str] = field(default_factory=dict)
    """Named SQL conditions that every row meets."""
    generated: tuple[str, ...] = ()
    """The columns that the table computes from its others."""
    key_is_derived: bool = False
    """The key is a fact about a query, not a choice, so it may be null or of any type."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TableMetadata):
            return NotImplemented
        ignored = {"schema": None, "key_is_derived": None}
        same_options = vars(self) | ignored == vars(other) | ignored
        return same_options and self.schema.equals(other.schema, check_metadata=True)
