"""What the commands tell about a table."""

from collections import Counter
from dataclasses import asdict

import polars as pl

from dagster_lake.model.capabilities import ListedFile, file_tree
from dagster_lake.model.commit import CommitFiles
from dagster_lake.model.errors import GapError
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import CHANGE_TYPE, columns
from dagster_lake.model.types import type_name
from dagster_lake.rollback.execution import RollbackResult
from dagster_lake.table.api.table import Table
from dagster_lake.table.changes.difference import Difference
from dagster_lake.table.changes.feed import TYPE_LABEL
from dagster_lake.table.changes.reader import with_change_type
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
    return pl.DataFrame(
        rows, {"version": pl.String, "timestamp": _TIME, **words, **counts, **paths, "run_id": pl.String}
    )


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


def difference(found: Difference, limit: int) -> tuple[dict[str, object], pl.DataFrame]:
    """A summary, and so many changes of each kind."""
    old, new = (
        {field.name: type_name(field.type) for field in side.state.metadata.schema}
        for side in (found.old, found.new)
    )
    counts, changed, samples = Counter[str](), Counter[str](), list[pl.DataFrame]()
    for piece in found.pieces():
        for change_type, rows in piece._asdict().items():
            samples.append(with_change_type(rows.head(max(0, limit - counts[change_type])), change_type))
            counts[change_type] += rows.height
        for before, after in zip(piece.update_preimage, piece.update_postimage, strict=True):
            changed[before.name] += int(before.ne_missing(after).sum())
    summary: dict[str, object] = {
        "key": list(found.key),
        "columns_added": {name: dtype for name, dtype in new.items() if name not in old},
        "columns_removed": {name: dtype for name, dtype in old.items() if name not in new},
        "columns_retyped": {
            name: f"{old[name]} to {each}" for name, each in new.items() if old.get(name, each) != each
        },
        "rows_before": found.old.state.row_count(),
        "rows_after": found.new.state.row_count(),
        "rows_inserted": counts["insert"],
        "rows_updated": counts["update_postimage"],
        "rows_deleted": counts["delete"],
        "updates_by_column": dict(+changed),
    }
    if not samples:
        return summary, pl.DataFrame()
    sample, label = pl.concat(samples), TYPE_LABEL if CHANGE_TYPE in new else CHANGE_TYPE
    sample = sample.sort(columns(found.key), maintain_order=True) if found.key else sample
    return summary, sample.select(pl.col(TYPE_LABEL).alias(label), pl.exclude(TYPE_LABEL))


def rollback(result: RollbackResult) -> pl.DataFrame:
    texts = {"version": pl.String, "restored_version": pl.String, "excluded_files": _PATHS}
    rows = pl.DataFrame(list(map(asdict, result.tables))).cast(texts)  # type: ignore[arg-type]
    return rows.with_columns(run_id=pl.lit(result.run_id, pl.String))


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
