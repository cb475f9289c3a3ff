"""A snapshot's summary, by which other engines tell what kind of commit it was."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from dagster_lake.formats.iceberg.metadata.manifest_schemas import DATA, EQUALITY_DELETES
from dagster_lake.formats.iceberg.metadata.manifests import Entry
from dagster_lake.model.commit import Operation

_TOTALS = ("data-files", "delete-files", "records", "files-size", "position-deletes", "equality-deletes")


def summarize(
    operation: Operation,
    added: Sequence[Entry],
    removed: Sequence[Entry],
    parent: dict[str, str],
    parent_entries: Callable[[], Iterable[Entry]],
) -> dict[str, str]:
    gained, lost = _counts(added), _counts(removed)
    if all(f"total-{name}" in parent for name in _TOTALS):
        before = Counter({name: int(parent[f"total-{name}"]) for name in _TOTALS})
    else:
        before = _counts(parent_entries())
    counts = {f"added-{name}": count for name, count in gained.items()}
    counts |= {
        f"{'deleted' if name in {'data-files', 'records'} else 'removed'}-{name}": n
        for name, n in lost.items()
    }
    counts |= {f"total-{name}": before[name] + gained[name] - lost[name] for name in _TOTALS}
    counts["changed-partition-count"] = len({entry.partition_key for entry in [*added, *removed]})
    if operation is Operation.COMPACT:
        spelled = "replace"
    elif not removed and not gained["delete-files"]:
        spelled = "append"
    else:
        spelled = "overwrite" if gained["data-files"] else "delete"
    return {
        "operation": spelled,
        **{name: str(count) for name, count in counts.items()},
        "engine-name": "dagster-lake",
    }


def _counts(entries: Iterable[Entry]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for entry in entries:
        rows = entry.file["record_count"]
        counts["files-size"] += entry.file.get("content_size_in_bytes") or entry.file["file_size_in_bytes"]
        if entry.content == DATA:
            counts.update({"data-files": 1, "records": rows})
        else:
            delete_type = "equality" if entry.content == EQUALITY_DELETES else "position"
            counts.update(
                {
                    "delete-files": 1,
                    "dvs" if entry.is_vector else f"{delete_type}-delete-files": 1,
                    f"{delete_type}-deletes": rows,
                }
            )
    return counts
