"""A state file names the identity of each column, so that it can be read under any later schema."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import SchemaError
from dagster_lake.model.reshape import by_name, relabel, reshape_column, with_large_offsets
from dagster_lake.model.schema import identity, polars_schema
from dagster_lake.model.types import children, with_children
from dagster_lake.table.state.kinds import KEY_NAMES

_OWN_PREFIX = "_lake_"


def names_by_identity(fields: Iterable[pa.Field], parent: str = "") -> Iterator[tuple[str, str]]:
    """At every depth."""
    for field in fields:
        yield (path := _path(parent, field)), field.name
        yield from names_by_identity(children(field.type), path)


def as_now(entries: pl.DataFrame, names: Mapping[str, str], schema: pa.Schema) -> pl.DataFrame:
    """With the names and types of `schema`, and without the columns that it has dropped or replaced."""
    dtypes = polars_schema(schema)
    kept = {names[path]: field for field in schema if (path := _path("", field)) in names}
    found = [values for values in entries if values.name.startswith(_OWN_PREFIX)]
    for name in filter(kept.__contains__, entries.columns):
        values, field = entries.get_column(name), kept[name]
        if values.dtype == dtypes[field.name] and not values.dtype.is_nested():
            found.append(values.alias(field.name))
            continue
        with suppress(SchemaError):  # Another engine gave the column an unrelated type.
            held = reshape_column(values.to_frame().to_arrow().column(0), _as_then(field, names, ""), by_name)
            chunks = [relabel(chunk, with_large_offsets(field.type)) for chunk in held.chunks]
            found.append(pl.Series(field.name, pa.chunked_array(chunks)))
    renamed = pl.element().replace_strict(
        list(kept), [field.name for field in kept.values()], default=None, return_dtype=pl.String
    )
    return pl.DataFrame(found).with_columns(
        pl.selectors.by_name(KEY_NAMES, require_all=False).as_expr().list.eval(renamed)
    )


def _as_then(field: pa.Field, names: Mapping[str, str], parent: str) -> pa.Field:
    path = _path(parent, field)
    inner = [_as_then(child, names, path) for child in children(field.type)]
    return pa.field(names.get(path, _OWN_PREFIX + path), with_children(field.type, inner))


def _path(parent: str, field: pa.Field) -> str:
    return f"{parent}/{identity(field)!r}"
