"""What a Delta table demands of each new row."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from dagster_lake.formats.delta.metadata.schemas import native
from dagster_lake.formats.delta.metadata.table import GENERATED
from dagster_lake.model.errors import SchemaError, UnsupportedError
from dagster_lake.model.format import RowRules
from dagster_lake.model.schema import leaf, polars_schema, struct_leaves, walk
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import children

_LENGTH_LIMIT = "__CHAR_VARCHAR_TYPE_STRING"


class _Rule(NamedTuple):
    feature: str
    description: str
    text: str
    generates: str | None = None


def row_rules(table: TableMetadata) -> RowRules:
    checks, generated = dict(_length_checks(table.schema)), {}
    if rules := list(_sql_rules(table)):
        from dagster_lake.formats.delta.write.spark_sql import (  # Slow to import.
            UntranslatableError,
            translate,
        )

        dtypes = polars_schema(table.schema)
        for rule in rules:
            try:
                if rule.generates is None:
                    checks[f"{rule.description} ({rule.text})"] = translate(rule.text, dtypes, pl.Boolean())
                else:
                    generated[rule.generates] = translate(rule.text, dtypes, dtypes[rule.generates])
            except UntranslatableError as error:
                raise UnsupportedError(
                    f"the feature {rule.feature!r} cannot be kept for {rule.description} ({rule.text}): "
                    f"{error}. Change that expression, or write the rows with Spark."
                ) from error
    return RowRules(checks, generated)


def check_rules_keep_their_columns(before: TableMetadata, after: TableMetadata) -> None:
    """Rules name columns as text, so a column that one names cannot be renamed, dropped or retyped."""
    if not (rules := list(_sql_rules(after))):
        return
    from dagster_lake.formats.delta.write.spark_sql import UntranslatableError, column_paths

    had, has = (
        {tuple(map(str.lower, path)): field.type for path, field in walk(each.schema)}
        for each in (before, after)
    )
    changed = [
        path for path, dtype in had.items() if path not in has or (not children(dtype) and has[path] != dtype)
    ]
    for rule in rules if changed else ():
        try:
            named = [*column_paths(rule.text), *([(rule.generates.lower(),)] if rule.generates else [])]
        except UntranslatableError:
            named = [()]
        if lost := [path for path in changed if any(path[: len(each)] == each for each in named)]:
            raise SchemaError(
                f"{rule.description} ({rule.text}) needs {'.'.join(lost[0])!r} as it is. "
                "Drop that rule first."
            )


def _sql_rules(table: TableMetadata) -> Iterator[_Rule]:
    for name, text in table.constraints.items():
        yield _Rule("checkConstraints", f"the constraint {name!r}", text)
    for path, field in walk(table.schema):
        if invariant := native(field).get("delta.invariants"):
            text = json.loads(invariant)["expression"]["expression"]
            yield _Rule("invariants", f"the invariant of {'.'.join(path)!r}", text)
    for name in table.generated:
        text = native(table.schema.field(name))[GENERATED]
        yield _Rule("generatedColumns", f"the generated column {name!r}", text, name)


def _length_checks(schema: pa.Schema) -> Iterator[tuple[str, pl.Expr]]:
    """Spark keeps VARCHAR(n) as a string with a note, and counts on writers to respect it."""
    plain_paths = {path for path, _ in struct_leaves(schema)}
    for path, field in walk(schema):
        if (declared := native(field).get(_LENGTH_LIMIT)) is None:
            continue
        name, limit = ".".join(path), re.fullmatch(r"(?:var)?char\((\d+)\)", declared)
        if limit is None or path not in plain_paths:
            raise UnsupportedError(
                f"the lengths in {name!r}, a {declared}, cannot be checked. Write it with Spark."
            )
        yield (
            f"the type {declared} of {name!r}",
            (leaf(path).str.len_chars() <= int(limit[1])).fill_null(True),
        )
