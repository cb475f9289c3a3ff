"""An asset that loads the files which land in a folder."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, Unpack

import dagster as dg
from pydantic import ValidationError

from dagster_lake.ingest.settings import ReadSettings
from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.keyword_options import showing_options
from dagster_lake.orchestration.assets.decorators import define_asset
from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.config.dagster_arguments import AssetKeyLike, StepArguments, key_of
from dagster_lake.orchestration.config.locations import lake_store
from dagster_lake.orchestration.config.options import CheckOptions, WriteOptions
from dagster_lake.orchestration.config.validation import invalid_option, refuse_options
from dagster_lake.orchestration.execution.commit import OwnRefresh
from dagster_lake.orchestration.execution.progress import reporting_progress
from dagster_lake.orchestration.execution.target import own_target
from dagster_lake.storage.location import Location
from dagster_lake.table.frames.source import table_schema

_CHECK = "files_loaded"
_MOST_FILES_SHOWN = 50


class IngestOptions(WriteOptions, CheckOptions, StepArguments):
    pass


@showing_options
def build_ingest_asset(
    key: AssetKeyLike,
    source: Location,
    *,
    pattern: str = "*",
    schema_overrides: Mapping[str, Any] | None = None,
    file_column: str = "source_file",
    on_bad_file: Literal["fail", "set_aside"] = "fail",
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    time_zone: str | None = None,
    sheet: str | None = None,
    min_age: timedelta = timedelta(0),
    source_options: Mapping[str, str] | None = None,
    **options: Unpack[IngestOptions],
) -> dg.AssetsDefinition:
    """Define an asset that appends the new CSV, JSON, Excel and Parquet files of a folder, each once.

    A setting that is left out is worked out from each file. If a file could be read in two ways, the error
    names the setting that decides. It also takes the options of `lake_asset` that suit an append.

    Args:
        key: The asset's key.
        source: A folder or a bucket prefix. Its files are never changed or moved.
        pattern: Which paths below `source` to load, as in "orders/*.csv".
        schema_overrides: Polars types for some or all columns.
        file_column: The name of the column that holds each row's file.
        on_bad_file: "fail" loads nothing. "set_aside" loads the other files, and reports the bad ones.
        encoding: The encoding of text files, such as "cp1250".
        delimiter: The character between a CSV file's cells.
        header_line: The line that holds a CSV file's column names, counted from 1.
        decimal: The decimal mark.
        day_first: Whether 01/02/2025 is in February.
        time_zone: The zone of times that name none.
        sheet: The sheet of an Excel workbook. By default the first.
        min_age: How long a file must have been unchanged, so that a half-written one waits.
        source_options: The `storage_options` of `source`, if they are not the lake's.

    Example::

        order_events = build_ingest_asset("order_events", "s3://shop/landing", on_bad_file="set_aside")
    """
    asset_key = key_of(key)
    with error_context(asset_key.to_user_string()):
        refuse_options(options, ["mode", "partitions_def", "partition_expr"], "an ingest asset")
        try:
            settings = ReadSettings(
                pattern=pattern,
                schema_overrides=dict(schema_overrides or {}),
                file_column=file_column,
                on_bad_file=on_bad_file,
                encoding=encoding,
                delimiter=delimiter,
                header_line=header_line,
                decimal=decimal,
                day_first=day_first,
                time_zone=time_zone,
                sheet=sheet,
                min_age=min_age,
            )
        except ValidationError as error:
            raise invalid_option(error) from None
        table_schema(settings.schema_overrides)
        if options.get("schema_mode") == "overwrite":
            raise InputError('an ingest asset only appends. Give schema_mode="merge" to add columns.')

    # With a check, Dagster takes no annotation of the result that lets it have a value.
    def ingest(context: dg.AssetExecutionContext):  # type: ignore[no-untyped-def]
        from dagster_lake.ingest.ingestion import Ingestion  # Its detectors are slow to import.

        lake, target = own_target(step := Step(context.op_execution_context))
        with error_context(target.handle.name), reporting_progress(step, "Reading the new files"):
            folder = lake_store(lake, source, source_options)
            if f"{target.handle.name}/".startswith(f"{folder.uri}/"):
                raise InputError(f"it lies within {folder.uri}, and would load its own files. Move one.")
            run = Ingestion(target.handle, folder, settings, target.options["schema_mode"] or "strict")
        missing = f"There is no folder {folder.uri}. Check `source`, or create the folder."
        problems = [
            *([missing] if run.is_folder_missing else []),
            *run.set_aside.values(),
            *(f"{path!r} has changed since it was loaded, and was not loaded again." for path in run.changed),
            *(
                f"{path!r} is not named as a CSV, JSON, Excel or Parquet table, and was left out."
                for path in run.ignored
            ),
        ]
        for problem in problems[:_MOST_FILES_SHOWN]:
            context.log.warning(problem)
        counts = {
            "loaded": run.loaded,
            "set_aside": run.set_aside,
            "changed": run.changed,
            "ignored": run.ignored,
            "excluded": run.excluded,
            "waiting": run.waiting,
        }
        metadata: dict[str, Any] = {f"lake/files_{name}": len(files) for name, files in counts.items()}
        if run.read_as:
            ways = (f"{count:,} as {way}" for way, count in run.read_as.most_common(_MOST_FILES_SHOWN))
            metadata["lake/files_read_as"] = dg.MetadataValue.text("\n".join(ways))
        if problems:
            metadata["lake/file_problems"] = dg.MetadataValue.text("\n".join(problems[:_MOST_FILES_SHOWN]))
        check = dg.AssetCheckResult(
            check_name=_CHECK, passed=not problems, severity=dg.AssetCheckSeverity.WARN, metadata=metadata
        )
        return dg.MaterializeResult(value=OwnRefresh(run.commit), metadata=metadata, check_results=[check])

    told = "No file was set aside, changed after it was loaded, or left out."
    checks = [
        *(options.get("check_specs") or ()),
        dg.AssetCheckSpec(_CHECK, asset=asset_key, description=told),
    ]
    return define_asset(ingest, {**options, "key": asset_key, "mode": "append", "check_specs": checks})
