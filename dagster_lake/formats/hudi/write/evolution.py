"""Which tables we may write, and which changes to one Hudi's readers can follow."""

import re

import pyarrow as pa

from dagster_lake.formats.hudi.metadata.config import (
    CREATE_SCHEMA,
    DROPS_PARTITION_COLUMNS,
    HIVE_STYLE,
    KEY_FIELDS,
    KEY_GENERATOR,
    KEY_GENERATOR_CLASS,
    MERGE_MODE,
    METADATA_ENABLED,
    NAME,
    ORDERING_FIELDS,
    PARTITION_FIELDS,
    SLASHED_DATES,
    TIME_ZONE,
    TYPE,
    URL_ENCODED,
    VERSION,
    Config,
)
from dagster_lake.formats.hudi.metadata.keys import can_be_key
from dagster_lake.formats.hudi.metadata.partitions import can_partition_by
from dagster_lake.formats.hudi.metadata.schemas import IS_DELETED
from dagster_lake.formats.hudi.metadata.table import DERIVED
from dagster_lake.formats.hudi.snapshot.state import HudiState
from dagster_lake.model.errors import (
    BY_COPYING,
    InputError,
    SchemaError,
    UnsupportedError,
    by_rewriting,
    unsupported,
)
from dagster_lake.model.schema import FieldPath, listed, project, walk
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import shape, type_name

_FIXED = {VERSION: "9", "hoodie.table.initial.version": "9", "hoodie.timeline.layout.version": "2"}
_DEFAULTS = {
    "hoodie.timeline.path": "timeline",
    "hoodie.timeline.history.path": "history",
    "hoodie.archivelog.folder": "archived",
    "hoodie.table.format": "native",
    TIME_ZONE: "UTC",
    HIVE_STYLE: "true",
    URL_ENCODED: "true",
    DROPS_PARTITION_COLUMNS: "false",
    # Spark takes these as its defaults. With a metadata table, it would lock us out.
    METADATA_ENABLED: "false",
}
_AGREED = re.compile(r"hoodie\.(table|timeline|database|record\.merge|populate|datasource\.write|metadata)\.")
"""The properties that live in `hoodie.properties`, and that stay as the table was made."""


def new_config(name: str, wanted: TableMetadata, schema: str) -> Config:
    given = {key: value for key, value in wanted.properties.items() if _AGREED.match(key)}
    if taken := [key for key in given if key in DERIVED or key in _FIXED]:
        raise InputError(
            f"the property {listed(taken)} follows from the table's other options. Leave it out."
        )
    mode = "EVENT_TIME_ORDERING" if given.get(ORDERING_FIELDS) else "COMMIT_TIME_ORDERING"
    own = {NAME: re.sub(r"[^A-Za-z0-9_]", "_", name), MERGE_MODE: mode, CREATE_SCHEMA: schema}
    return fitted_config(Config(_DEFAULTS | own | given | _FIXED), wanted)


def fitted_config(config: Config, wanted: TableMetadata) -> Config:
    """A merge-on-read table stays one, since it may have log files."""
    key, partition_by = _record_key(wanted), wanted.partition_by
    values = dict(config.values)
    values[TYPE] = "MERGE_ON_READ" if wanted.merge_on_read else config.text(TYPE, "COPY_ON_WRITE")
    if TYPE not in config.values or (key, partition_by) != (
        config.names(KEY_FIELDS),
        config.names(PARTITION_FIELDS),
    ):
        is_complex = max(len(key), len(partition_by)) > 1
        values[KEY_GENERATOR] = "NON_PARTITION" if not partition_by else "COMPLEX" if is_complex else "SIMPLE"
        values |= {
            KEY_FIELDS: ",".join(key),
            PARTITION_FIELDS: ",".join(partition_by),
            KEY_GENERATOR_CLASS: "",
        }
        values = {name: value for name, value in values.items() if value or name not in DERIVED}
    return Config(values)


def wants_no_metadata_table(table: TableMetadata) -> bool:
    return table.properties.get(METADATA_ENABLED, "").lower() == "false"


def check_no_metadata_table(config: Config) -> None:
    if config.has_metadata_table:
        raise UnsupportedError(
            "it has a metadata table, which a write of ours would leave stale, so that Spark and Trino "
            f"would miss rows. To drop it, set the table property {METADATA_ENABLED}=false."
        )


def check_writable(state: HudiState, wanted: TableMetadata) -> None:
    config = state.config
    if config.version != 9:
        raise UnsupportedError(
            f"it is in Hudi table version {config.version}, which dagster-lake reads and does not write. "
            "Upgrade it to version 9 by writing to it once with Hudi 1.1 or later."
        )
    if not wants_no_metadata_table(wanted):
        check_no_metadata_table(config)
    if state.groups and all(re.match(r"0000\d{4}-", group.file_id) for group in state.groups):
        raise UnsupportedError(
            "its files are named like those of a bucket index, which a write of ours would break. "
            "Write it with Spark or Flink, or copy its rows to a new table."
        )
    if state.replay.evolves_on_read:
        raise unsupported("schema-on-read", "write")
    if not set(config.names(KEY_FIELDS)) <= set(state.metadata.schema.names) and not state.replay.settings:
        raise unsupported("a key inside a struct", "write")


def check_unreserved(schema: pa.Schema) -> None:
    if reserved := [
        name for name in schema.names if name.lower().startswith("_hoodie_") and name != IS_DELETED
    ]:
        raise SchemaError(
            f"column names that start with '_hoodie_' are Hudi's own. Rename or drop {listed(reserved)}."
        )


def check_config(config: Config, wanted: TableMetadata) -> None:
    for key, usual in (
        ("hoodie.populate.meta.fields", True),
        ("hoodie.table.cdc.enabled", False),
        (DROPS_PARTITION_COLUMNS, False),
        (SLASHED_DATES, False),
    ):
        if config.flag(key, usual) != usual:
            raise unsupported(f"{key}={config.text(key)}", "write")
    if config.key_generator not in ("simple", "complex", "nonpartition"):
        raise unsupported(f"the {config.key_generator} key generator", "write")
    if wanted.constraints:
        raise UnsupportedError("a Hudi table has no constraints. Check the rows before you write them.")
    schema = wanted.schema
    if unknown := [name for name in wanted.partition_by if name not in schema.names]:
        raise InputError(
            f"Hudi partitions by columns, and it has none named {listed(unknown)}. Add it as a column."
        )
    if len(set(wanted.partition_by)) < len(wanted.partition_by):
        raise InputError("`partition_by` names a column twice. Name it once.")
    project(schema, [*wanted.sort_by, *config.ordering_fields])
    for role, names, fits in (
        ("key", _record_key(wanted), can_be_key),
        ("partition column", wanted.partition_by, can_partition_by),
    ):
        for field in project(schema, names):
            if not fits(field.type):
                raise UnsupportedError(
                    f"{field.name!r} is {type_name(field.type)}, which Hudi's writers do not all spell "
                    f"alike in a {role}. Cast it to text, an integer or a date."
                )


def check_change(base: HudiState, wanted: TableMetadata, *, keeps_files: bool) -> None:
    had = base.metadata
    for key in had.properties.keys() | wanted.properties.keys():
        value = wanted.properties.get(key)
        if key == METADATA_ENABLED and str(value).lower() == "false":
            continue
        if _AGREED.match(key) and value not in (had.properties.get(key), base.config.values.get(key, "")):
            raise UnsupportedError(
                f"the property {key!r} is fixed when a Hudi table is made. Copy to a new table."
            )
    if len(wanted.partition_by) > len(had.partition_by):
        raise UnsupportedError(
            f"its partition_by is {list(had.partition_by)}, and Hudi's readers would not look below those "
            "folders for more partition columns. Declare what it has, or make a new table."
        )
    if not keeps_files or not base.groups:
        return
    for option, before, after in (
        ("primary_key", _record_key(had), _record_key(wanted)),
        ("partition_by", had.partition_by, wanted.partition_by),
    ):
        if before != after and set(before) <= set(wanted.schema.names):
            raise UnsupportedError(
                f"its {option} is {list(before)}, and Hudi cannot make it {list(after)} for the rows it has. "
                f"{BY_COPYING}"
            )
    if lost := [name for name in (*had.primary_key, *had.partition_by) if name not in wanted.schema.names]:
        raise UnsupportedError(
            f"Hudi places rows by {lost[0]!r}, so it cannot be renamed or dropped in place. Create a new "
            "table, and append `table.scan().rename(...)` to it."
        )
    _check_columns(dict(walk(had.schema)), dict(walk(wanted.schema)))


def _check_columns(before: dict[FieldPath, pa.Field], after: dict[FieldPath, pa.Field]) -> None:
    for path, old in before.items():
        new, name = after.get(path), ".".join(path)
        if new is None:
            added = [each for each in after if each not in before]
            step = f"rename({{{name!r}: {added[0][0]!r}}})" if added else f"drop({name!r})"
            raise UnsupportedError(
                f"Hudi matches columns by name, so {name!r} cannot be renamed or dropped in place. "
                f"{by_rewriting(step if len(path) == 1 else 'with_columns(...)')}"
            )
        if shape(old.type) == "leaf" and new.type not in (old.type, {pa.int32(): pa.int64()}.get(old.type)):
            raise UnsupportedError(
                f"in Hudi only int32 widens to int64, not {name!r} from {type_name(old.type)} to "
                f"{type_name(new.type)}. Cast it in the frame, or convert the table's column. "
                f"{by_rewriting('cast(...)')}"
            )


def _record_key(table: TableMetadata) -> tuple[str, ...]:
    return () if table.key_is_derived else table.primary_key
