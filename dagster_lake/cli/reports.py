"""What the commands tell about a table, from its metadata alone."""

from dataclasses import asdict

import polars as pl

from dagster_lake.model.capabilities import ListedFile, file_tree
from dagster_lake.model.commit import CommitFiles
from dagster_lake.model.errors import GapError
from dagster_lake.model.format import TableState
from dagster_lake.model.types import type_name
from dagster_lake.table.api.table import Table
from dagster_lake.table.metadata.handle import TableHandle

_TIME, _PATHS = pl.Datetime("us", "UTC"), pl.List(pl.String)


def description(table: Table, state: TableState) -> dict[str, object]:
    metadata, files = state.metadata, state.slice_index()
    return {
        "location": table.uri,
        "format": table.format,
        "version": _text(None if table.version is None else state.version),
        "rows": state.row_count(),
        "files": files.height,
        "bytes": int(files["size"].sum()),
        "dead_rows": int(files["dead_rows"].sum()),
        "columns": {f.name: type_name(f.type) + ("" if f.nullable else " not null") for f in metadata.schema},
        "primary_key": list(metadata.primary_key),
        "partition_by": list(metadata.partition_by),
        "sort_by": list(metadata.sort_by),
        "row_updates": "merge_on_read" if metadata.merge_on_read else "copy_on_write",
        "constraints": dict(metadata.constraints),
        "properties": dict(metadata.properties),
        "named_versions": {name: str(number) for name, number in table.named_versions().items()},
    }


def history(table: Table, limit: int | None) -> pl.DataFrame:
    entries = table.history()
    landed = [each.version for each in entries if each.state == "completed"]
    shown = entries[:limit]
    files = _files_by_version(table._handle, landed, sum(each.state == "completed" for each in shown))
    rows = [
        asdict(each)
        | {"version": str(each.version)}
        | (_changed_paths(files[each.version]) if each.version in files else {})
        for each in shown
    ]
    counts = dict.fromkeys(("rows_inserted", "rows_updated", "rows_deleted"), pl.Int64)
    paths = dict.fromkeys(("files_added", "files_removed"), _PATHS)
    words = dict.fromkeys(("operation", "state"), pl.String)
    return pl.DataFrame(rows, {"version": pl.String, "timestamp": _TIME, **words, **counts, **paths})


def files(state: TableState, *, indents: bool) -> pl.DataFrame:
    dtypes = [pl.String if name in ("kind", "path") else pl.Int64 for name in ListedFile._fields]
    rows = pl.DataFrame(
        list(file_tree(state)), dict(zip(ListedFile._fields, dtypes, strict=True)), orient="row"
    )
    if not indents:
        return rows
    return rows.with_columns(kind=pl.lit("  ").repeat_by("depth").list.join("") + pl.col("kind")).drop(
        "depth"
    )


def holds(table: Table) -> pl.DataFrame:
    rows = [(each.holder, str(each.version), each.lapses_at) for each in table.holds()]
    return pl.DataFrame(rows, {"holder": pl.String, "version": pl.String, "lapses_at": _TIME}, orient="row")


def _files_by_version(handle: TableHandle, versions: list[int], count: int) -> dict[int, CommitFiles]:
    """Of the newest `count`. What the oldest retained commit changed may have expired."""
    for since in [versions[count]] if count < len(versions) else [None, *versions[-1:]]:
        try:
            found = handle.format.commit_files(since, handle.head()) if count else []
        except GapError:
            continue
        return {each.commit.version: each for each in found}
    return {}


def _changed_paths(commit: CommitFiles) -> dict[str, list[str]]:
    added, removed = (
        {path for each in slices for path in [each.path, *(path for _, path in each.companions())]}
        for slices in (commit.added, commit.removed)
    )
    return {"files_added": sorted(added - removed), "files_removed": sorted(removed - added)}


def _text(version: int | None) -> str | None:
    """JSON's readers round a snapshot id."""
    return None if version is None else str(version)
