"""Keep mirrors and other tables from being written as each other."""

from collections.abc import Mapping

from dagster_lake.model.errors import InputError, UnsupportedError
from dagster_lake.model.format import NO_VERSION, TableState
from dagster_lake.model.table_metadata import COPY_OF, MIRROR_OF


def check_not_a_mirror(state: TableState) -> None:
    if source := state.metadata.properties.get(MIRROR_OF):
        raise UnsupportedError(f"it is a mirror, and read-only. Change its source, {source}.")


def check_may_be_marked(head: TableState | None, properties: Mapping[str, str]) -> None:
    """Refuses to give a mirror's mark to any other table, whose rows the run would replace."""
    if head is None:
        return
    marks = {MIRROR_OF, COPY_OF} & (properties.keys() - head.metadata.properties.keys())
    if head.version == NO_VERSION:
        marks -= {COPY_OF}  # It comes with the first commit, which can fail once the table exists.
    if marks:
        raise InputError("there is a table here that is not a mirror. Give the mirror another place.")
