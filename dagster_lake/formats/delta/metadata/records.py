"""Records are `txn` actions, which every engine carries through its checkpoints and no protocol gates."""

import re
from collections.abc import Iterable, Mapping

from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.model.stored import FORMAT_VERSION, check_format_version

_APP_ID = re.compile(r"dagster-lake/(\d+)/(.*)", re.DOTALL)
_REMOVED = -(2**63)
"""A `txn` cannot be taken back."""


def read_records(transactions: Iterable[Action]) -> dict[str, int]:
    records = {}
    for action in transactions:
        if ours := _APP_ID.fullmatch(action["appId"]):
            check_format_version(int(ours[1]), f"the transaction {action['appId']!r}")
            if action["version"] != _REMOVED:
                records[ours[2]] = action["version"]
    return records


def record_actions(records: Mapping[str, int | None], now: int) -> list[Action]:
    return [
        {
            "appId": f"dagster-lake/{FORMAT_VERSION}/{name}",
            "version": _REMOVED if value is None else value,
            "lastUpdated": now,
        }
        for name, value in records.items()
    ]
