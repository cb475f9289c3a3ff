"""What a materialization shows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import dagster as dg
import polars as pl
import pyarrow as pa
from pyroaring import BitMap

from dagster_lake.model.digest import digest
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import columns
from dagster_lake.model.stopwatch import Stopwatch
from dagster_lake.model.types import type_name
from dagster_lake.table.frames.display import texts
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.incremental.refresh import Outcome
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.history import rows_as_of
from dagster_lake.table.metadata.partition_scope import Scope, for_each
from dagster_lake.table.scan.reader import Selection, read_selections
from dagster_lake.table.scan.scan import scan_state
from dagster_lake.table.transaction.partitions import ROWS

VERSION, REFRESH, REASON, PREVIEW = "lake/version", "lake/refresh", "lake/refresh_reason", "lake/preview"

WARNINGS, COLUMN_SCHEMA = "lake/warnings", "dagster/column_schema"
_PREVIEW_COLUMNS = 30
_PREVIEW_CHARACTERS = 60


def data_version(handle: TableHandle, state: TableState, scope: Scope | None) -> str:
    if scope is None:
        return f"{rows_as_of(handle, state)}@{state.table_id}"
    marks = {state.records.get(name, 0) for name in for_each({ROWS: None}, scope)}
    return f"{digest(repr(sorted(marks))):x}@{state.table_id}"


def write_metadata(outcome: Outcome, rows_read: int, versions_read: dict[str, int]) -> dict[str, Any]:
    metadata = {
        VERSION: str(outcome.result.version),
        REFRESH: outcome.kind,
        REASON: outcome.reason,
        "lake/rows_read": count(rows_read),
        "lake/rows_inserted": count(outcome.result.rows_inserted),
        "lake/rows_updated": count(outcome.result.rows_updated),
        "lake/rows_deleted": count(outcome.result.rows_deleted),
    }
    if versions_read:
        # Spelled as the run tag `lake/versions` takes it.
        metadata["lake/versions_read"] = ",".join(
            f"{key}={version}" for key, version in sorted(versions_read.items())
        )
    return metadata


def cost_metadata(sources: Mapping[str, Source], stopwatch: Stopwatch) -> dict[str, Any]:
    inputs = {name: _reads(source) for name, source in sources.items()}
    totals = ("bytes_read", "files_read", "files_skipped")
    return {
        **{f"lake/{name}": count(sum(each[name] for each in inputs.values())) for name in totals},
        **({"lake/inputs": dg.MetadataValue.json(inputs)} if inputs else {}),
        **{f"lake/{name}_seconds": round(seconds, 3) for name, seconds in stopwatch.seconds.items()},
    }


def _reads(source: Source) -> dict[str, int]:
    meter, paths = source.meter, source.state.slice_index()["path"]
    return {
        "rows_read": meter.rows,
        "rows_from_cache": meter.cached_rows,
        "bytes_read": meter.bytes,
        "files_read": len(meter.paths),
        "files_skipped": len(paths) - int(paths.is_in(meter.paths).sum()),
    }


def table_metadata(
    handle: TableHandle,
    key: dg.AssetKey,
    state: TableState,
    column_lineage: Mapping[str, Sequence[dg.TableColumnDep]],
) -> dict[str, Any]:
    metadata = state.metadata
    # Only Dagster+ draws column lineage, so it is also told in words.
    origins = {
        name: "From "
        + ", ".join(_cell(f"{each.asset_key.to_user_string()}.{each.column_name}") for each in deps)
        for name, deps in column_lineage.items()
        if deps
    }
    described = [
        dg.TableColumn(
            field.name,
            type_name(field.type),
            origins.get(field.name),
            constraints=dg.TableColumnConstraints(
                nullable=field.nullable, other=["primary key"] if field.name in metadata.primary_key else []
            ),
        )
        for field in metadata.schema
    ]
    return {
        COLUMN_SCHEMA: dg.TableSchema(described),
        "dagster/table_name": handle.format.catalog_name or ".".join(key.path),
        "dagster/uri": dg.MetadataValue.path(handle.store.uri),
        "dagster/storage_kind": handle.format.icon,
        **({"dagster/column_lineage": dg.TableColumnLineage(column_lineage)} if column_lineage else {}),
    }


def preview(state: TableState, rows: int, scope: Scope | None) -> dg.MetadataValue[Any]:
    """Rows of the run's partitions, or of the newest file, which shows the last write and is cheap."""
    schema = pa.schema(list(state.metadata.schema)[:_PREVIEW_COLUMNS])
    if scope:
        own = scan_state("", state).filter(scope.condition(state.metadata.schema))
        frames: Iterable[pl.DataFrame] = [own.select(columns(schema.names)).head(rows).collect()]
    else:
        index = state.slice_index()
        newest = state.slices(pl.int_range(index.height, eager=True) == index.height - 1)
        frames = read_selections(
            (Selection(each, BitMap(islice(each.live_positions(), rows))) for each in newest), schema
        )
    return markdown(schema.names, frames)


def markdown(names: Sequence[str], frames: Iterable[pl.DataFrame]) -> dg.MetadataValue[Any]:
    lines: list[Sequence[str]] = [list(map(_cell, names)), ["---"] * len(names)]
    for frame in frames:
        lines += zip(*(map(_cell, texts(values)) for values in frame), strict=True)
    return dg.MetadataValue.md("\n".join(f"| {' | '.join(cells)} |" for cells in lines))


def count(number: int) -> int | float:
    """The UI drops integers above 32 bits."""
    return number if number < 2**31 else float(number)


def _cell(text: str | None) -> str:
    if text is None:
        return "*null*"
    if len(text) > _PREVIEW_CHARACTERS:
        text = f"{text[:_PREVIEW_CHARACTERS]}…"
    # In a code span nothing is markup, not even a bare link. Only the fence and the table's bars need care.
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text).replace("\\|", "\\ |").replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if text.strip() else ""
