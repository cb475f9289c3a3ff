"""What a Hudi table demands of new rows. They are staged, and `placement.py` then takes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from uuid import UUID

import polars as pl
import pyarrow as pa

from dagster_lake.formats.hudi.metadata.config import KEY_FIELDS, NAME, Config
from dagster_lake.formats.hudi.metadata.keys import key_checks, record_key
from dagster_lake.formats.hudi.metadata.partitions import partition_checks
from dagster_lake.formats.hudi.metadata.schemas import (
    COMMIT_TIME,
    IS_DELETED,
    RECORD_KEY,
    SEQUENCE_NUMBER,
    avro_schema,
    parse_schema,
)
from dagster_lake.formats.hudi.metadata.table import settings_of
from dagster_lake.formats.hudi.snapshot.state import HudiState
from dagster_lake.formats.hudi.write.evolution import (
    check_change,
    check_config,
    check_unreserved,
    check_writable,
    fitted_config,
    new_config,
)
from dagster_lake.model.errors import InputError
from dagster_lake.model.format import (
    STAGING_FOLDER,
    TARGET_FILE_SIZE,
    FileTuning,
    RowRules,
    SortKey,
    WriteContext,
    WriteFeatures,
)
from dagster_lake.model.schema import ROW_ID, STORED_NAME, column, struct_leaves
from dagster_lake.model.sizes import byte_size
from dagster_lake.model.table_metadata import TableMetadata

_MEASURED_COLUMNS = 32
_CODECS = {"uncompressed": "none", "snappy": "snappy", "gzip": "gzip"}


@dataclass(frozen=True, kw_only=True)
class HudiWriteContext(WriteContext):
    config: Config
    """As it will be after the commit."""
    avro: str
    key: pl.Expr | None
    small_file_limit: int
    """New rows join a base file that is smaller."""

    def new_path(self, partition: Mapping[str, pa.Scalar], name: UUID, *, is_change_file: bool) -> str:
        return f"{STAGING_FOLDER}/{name}"


def hudi_write_context(
    base: HudiState | None, name: str, wanted: TableMetadata, *, keeps_files: bool
) -> HudiWriteContext:
    if base:
        check_writable(base, wanted)
    check_unreserved(wanted.schema)  # First, since a parsed schema hides such columns.
    is_same = base is not None and wanted.schema.equals(base.metadata.schema)
    avro = (base and is_same and base.replay.schema) or avro_schema(
        wanted.schema, base.config.text(NAME) if base else name
    )
    table = replace(wanted, schema=parse_schema(avro))
    if base:
        check_change(base, table, keeps_files=keeps_files)
    config = fitted_config(base.config, table) if base else new_config(name, table, avro)
    check_config(config, table)

    schema, options = table.schema, config.overlaid(table.properties)
    leaves = [path for path, _ in struct_leaves(schema)]
    measured = [
        path for at, path in enumerate(leaves) if at < _MEASURED_COLUMNS or path[0] in table.primary_key
    ]
    codec = _CODECS.get(options.text("hoodie.parquet.compression.codec").lower(), "zstd")
    checks = key_checks(config, schema) | partition_checks(config, schema)
    if IS_DELETED in schema.names and schema.field(IS_DELETED).type == pa.bool_():
        checks[f"Hudi's rule that a stored row has no true {IS_DELETED!r}"] = column(IS_DELETED).ne_missing(
            True
        )
    # An updated row needs its old record key only where that does not follow from its columns.
    carried = {"_lake_key" if config.names(KEY_FIELDS) else ROW_ID: RECORD_KEY}
    carried |= {"_lake_commit": COMMIT_TIME, "_lake_number": SEQUENCE_NUMBER}
    size = byte_size(options.text("hoodie.parquet.max.file.size")) or TARGET_FILE_SIZE
    # Every merge reads the key, and here twice.
    packed = [
        each.name for each in schema if each.name in table.primary_key and pa.types.is_integer(each.type)
    ]
    return HudiWriteContext(
        config=config,
        avro=avro,
        key=record_key(config, schema),
        small_file_limit=whole_number(options, "hoodie.parquet.small.file.limit", 0),
        metadata=table,
        is_changed=base is None
        or base.config.has_metadata_table
        or not schema.equals(base.metadata.schema)
        or settings_of(table) != settings_of(base.metadata),
        file_schema=schema,
        partition_values={each: column(each) for each in table.partition_by},
        sort_keys=[SortKey(column(each), False, False) for each in table.sort_by],
        # Hudi's writers read files through Avro, whose decimals are bytes.
        tuning=FileTuning(codec, measured, packed, decimals_as_bytes=True, target_size=size),
        rules=lambda: RowRules(checks, {}),
        row_lineage=[
            pa.field(each, pa.string(), metadata={STORED_NAME: stored}) for each, stored in carried.items()
        ],
        features=WriteFeatures(places_rows=True),
    )


def whole_number(options: Config, key: str, default: int) -> int:
    if not (text := options.text(key, str(default))).isdecimal():
        raise InputError(f"its property {key!r} is {text!r}. Set it to a whole number.")
    return int(text)
