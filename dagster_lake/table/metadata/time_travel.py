"""Find a version by its number, its name or a time."""

import re
from datetime import UTC, datetime

from dagster_lake.model.capabilities import named_versions
from dagster_lake.model.errors import InputError, VersionNotFoundError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import listed
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.holds import check_not_expired


def resolve_state(
    handle: TableHandle,
    version: int | str | None,
    timestamp: datetime | str | None,
    head: TableState | None = None,
) -> TableState:
    """`head` is the newest state, if that was just looked up."""
    if version is not None and timestamp is not None:
        raise InputError("both a version and a timestamp were given. Give one.")
    head = head or handle.head()
    if timestamp is not None:
        version = handle.format.version_at(parse_timestamp(timestamp))
    if version is None or (number := version_number(handle, version)) == head.version:
        return head
    state = handle.format.state(number)
    check_not_expired(handle, state)
    return state


def version_number(handle: TableHandle, version: object) -> int:
    """Of a version given as its number, or as the name of a tag or a branch."""
    if isinstance(version, int) and not isinstance(version, bool):
        return version
    if not isinstance(version, str):
        raise InputError(
            f"a version is a whole number or a name, not {version!r}. Take one from `history()`."
        )
    if version in (named := named_versions(handle.format)):
        return named[version]
    if not re.fullmatch(r"-?\d+", version):
        raise VersionNotFoundError(
            f"no tag or branch is named {version!r}. It has: {listed(named) or 'none'}."
        )
    return int(version)


def parse_timestamp(timestamp: datetime | str) -> datetime:
    try:
        moment = timestamp if isinstance(timestamp, datetime) else datetime.fromisoformat(timestamp)
    except (ValueError, TypeError) as error:
        raise InputError(f"{timestamp!r} is not a time. Write it like '2025-01-31T09:00:00Z'.") from error
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
