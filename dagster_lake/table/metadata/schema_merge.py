"""The schema that a table has after taking a frame, or why it cannot take it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import Literal, get_args

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import InputError, SchemaError, by_rewriting
from dagster_lake.model.schema import BLANK, WHOLE, FieldPath, annotation, listed, walk
from dagster_lake.model.types import children, shape, type_name, widens, with_children

SchemaMode = Literal["strict", "merge", "overwrite"]


def fit_schema(
    table: pa.Schema, frame: pa.Schema, mode: SchemaMode, optional: Collection[str] = ()
) -> pa.Schema:
    """`optional` names the columns that a frame may always leave out."""
    if mode not in get_args(SchemaMode):
        raise InputError(f"there is no schema_mode {mode!r}. Choose from {listed(get_args(SchemaMode))}.")
    if mode == "overwrite":
        return pa.schema([_replacement(table, field) for field in frame])
    return pa.schema(_fit_struct(table, frame, mode == "merge", (), optional))


def new_fields(fields: Iterable[pa.Field], parent: FieldPath = ()) -> list[pa.Field]:
    """The fields as a table that lacks them adds them."""
    fields = [
        pa.field(f.name, pa.float64() if types.is_null(f.type) else f.type)
        if annotation(f, BLANK) or annotation(f, WHOLE)
        else f
        for f in fields
    ]
    for path, field in walk(fields, parent):
        if types.is_null(field.type):
            raise SchemaError(
                f"column {'.'.join(path)!r} is all null, so its type is unknown. "
                "Cast it to the type it will hold."
            )
        if field.type == pa.struct([]):
            raise SchemaError(
                f"column {'.'.join(path)!r} is a struct with no fields, which Parquet cannot store. "
                "Give it a field, or leave it out."
            )
    return fields


def _replacement(table: pa.Schema, field: pa.Field) -> pa.Field:
    """A column that keeps its type stays the same column, with its rules and comments."""
    if field.name in table.names:
        old = table.field(field.name)
        if types.is_null(field.type) or type_name(old.type) == type_name(field.type):
            return old
    return new_fields([field])[0]


def _fit_struct(
    table: Iterable[pa.Field],
    frame: Iterable[pa.Field],
    may_grow: bool,
    parent: FieldPath,
    optional: Collection[str] = (),
) -> list[pa.Field]:
    held, given = {field.name: field for field in table}, {field.name: field for field in frame}
    extra = [name for name in given if name not in held]
    missing = [name for name in held if name not in given and name not in optional]
    if not may_grow and (extra or missing):
        raise _different_columns(extra, missing, parent)
    added = new_fields((given[name] for name in extra), parent)
    fitted = [
        _fit_field(field, given[name], may_grow, (*parent, name)) if name in given else field
        for name, field in held.items()
    ]
    return fitted + added


def _fit_field(held: pa.Field, given: pa.Field, may_grow: bool, path: FieldPath) -> pa.Field:
    if types.is_null(given.type) or (annotation(given, WHOLE) and types.is_integer(held.type)):
        return held
    if annotation(given, BLANK):
        with suppress(SchemaError):
            return _fit_field(held, given.remove_metadata(), may_grow, path)
        return held
    if types.is_struct(held.type) and types.is_struct(given.type):
        return held.with_type(pa.struct(_fit_struct(held.type, given.type, may_grow, path)))
    if shape(held.type) == shape(given.type) != "leaf":
        pairs = zip(children(held.type), children(given.type), strict=True)
        return held.with_type(
            with_children(held.type, [_fit_field(h, g, may_grow, (*path, h.name)) for h, g in pairs])
        )
    if widens(given.type, held.type):
        return held
    can_widen = widens(held.type, given.type)
    if can_widen and may_grow:
        return held.with_type(given.type)
    way_out = (
        'or widen the table with schema_mode="merge".'
        if can_widen
        else f"or convert the table's column. {by_rewriting('cast(...)')}"
    )
    raise SchemaError(
        f"column {'.'.join(path)!r} is {type_name(held.type)} in the table and {type_name(given.type)} in "
        f"the frame. Cast it in the frame, {way_out}"
    )


def _different_columns(extra: list[str], missing: list[str], parent: FieldPath) -> SchemaError:
    def dotted(names: list[str]) -> str:
        return listed(".".join((*parent, name)) for name in names)

    causes = [f"has {dotted(extra)}, which the table lacks"] if extra else []
    causes += [f"lacks {dotted(missing)}, which the table has"] if missing else []
    close = get_close_matches(extra[0], missing, n=1) if extra else []
    hint = f" Did you mean {dotted(close)}?" if close else ""
    way_out = way_out_of_other_columns(extra, missing, "change the frame", parent)
    return SchemaError(f"the frame {', and '.join(causes)}.{hint} {way_out}")


def way_out_of_other_columns(
    extra: list[str], missing: list[str], remedy: str, parent: FieldPath = ()
) -> str:
    if not (extra and missing):
        return f'{remedy.capitalize()}, or allow this with schema_mode="merge".'
    old = ".".join((*parent, (get_close_matches(extra[0], missing, n=1) or missing)[0]))
    return (
        f"If a column was renamed, first rename it in the table, as in "
        f"`table.rename_column({old!r}, {extra[0]!r})`. Otherwise {remedy}, or use "
        'schema_mode="merge", which adds a new column and leaves the old rows null in it.'
    )
