"""The schema that a table has after taking a frame, or why it cannot take it."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Literal, get_args

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.schema import FieldPath, listed, walk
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


def check_typed(fields: Iterable[pa.Field], parent: FieldPath = ()) -> None:
    for path, field in walk(fields, parent):
        if types.is_null(field.type):
            raise SchemaError(
                f"column {'.'.join(path)!r} is all null, so its type is unknown. "
                "Cast it to the type it will hold."
            )


def _replacement(table: pa.Schema, field: pa.Field) -> pa.Field:
    """A column that keeps its type stays the same column, with its rules and comments."""
    if field.name in table.names:
        old = table.field(field.name)
        if types.is_null(field.type) or type_name(old.type) == type_name(field.type):
            return old
    check_typed([field])
    return field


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
    check_typed((given[name] for name in extra), parent)
    fitted = [
        _fit_field(field, given[name], may_grow, (*parent, name)) if name in given else field
        for name, field in held.items()
    ]
    return fitted + [given[name] for name in extra]


def _fit_field(held: pa.Field, given: pa.Field, may_grow: bool, path: FieldPath) -> pa.Field:
    if types.is_null(given.type):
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
        'or widen the table with schema_mode="merge"'
        if can_widen
        else 'or overwrite with schema_mode="overwrite"'
    )
    raise SchemaError(
        f"column {'.'.join(path)!r} is {type_name(held.type)} in the table and {type_name(given.type)} in "
        f"the frame. Cast it in the frame, {way_out}."
    )


def _different_columns(extra: list[str], missing: list[str], parent: FieldPath) -> SchemaError:
    def dotted(names: list[str]) -> str:
        return listed(".".join((*parent, name)) for name in names)

    causes = [f"has {dotted(extra)}, which the table lacks"] if extra else []
    causes += [f"lacks {dotted(missing)}, which the table has"] if missing else []
    close = get_close_matches(extra[0], missing, n=1) if extra else []
    hint = f" Did you mean {dotted(close)}?" if close else ""
    return SchemaError(
        f'the frame {", and ".join(causes)}.{hint} Change the frame, or allow this with schema_mode="merge".'
    )
