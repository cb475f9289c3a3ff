"""Turn Arrow data of one schema into another, at any depth, without changing a value."""

import json
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from dagster_lake.model.errors import SchemaError, UnsupportedError
from dagster_lake.model.schema import (
    DEFAULT,
    FIELD_ID,
    FORMER_NAMES,
    MATCH_BY_ID,
    OPAQUE,
    SPELLS_INTEGERS,
    annotated,
    annotation,
    stored_name,
)
from dagster_lake.model.types import children, is_list, shape, storable, type_name, widens, with_children

Matcher = Callable[[pa.Field, Sequence[pa.Field]], int | None]
"""Finds, among the fields at hand, the one that holds the wanted field's values."""

_LARGE = {pa.string().id: pa.large_string(), pa.binary().id: pa.large_binary()}


def by_name(wanted: pa.Field, present: Sequence[pa.Field]) -> int | None:
    return next((i for i, field in enumerate(present) if field.name == wanted.name), None)


def by_stored_field(wanted: pa.Field, present: Sequence[pa.Field]) -> int | None:
    """Match a table's field to those of a data file."""
    if annotation(wanted, MATCH_BY_ID) and any(annotation(field, FIELD_ID) for field in present):
        ids = [annotation(field, FIELD_ID) for field in present]
        return ids.index(annotation(wanted, FIELD_ID)) if annotation(wanted, FIELD_ID) in ids else None
    if (former := annotation(wanted, FORMER_NAMES)) is not None:
        return next((i for i, field in enumerate(present) if field.name in json.loads(former)), None)
    name = stored_name(wanted)
    exact = (i for i, field in enumerate(present) if field.name == name)
    other_case = (i for i, field in enumerate(present) if field.name.lower() == name.lower())
    return next(exact, next(other_case, None))


def reshape_column(values: pa.ChunkedArray, wanted: pa.Field, match: Matcher) -> pa.ChunkedArray:
    """The values under the wanted type, or its variant with 64-bit offsets. Absent fields are null."""
    chunks = values.chunks or [pa.nulls(0, values.type)]
    return pa.chunked_array([_reshape(chunk, wanted, match, wanted.name) for chunk in chunks])


def with_default(field: pa.Field, value: pa.Array) -> pa.Field:
    return annotated(field, {DEFAULT: pa.record_batch({"value": value}).serialize().to_pybytes().hex()})


def absent_values(field: pa.Field, rows: int) -> pa.Array:
    """What a file that lacks the field holds."""
    if (default := annotation(field, DEFAULT)) is None:
        return pa.nulls(rows, with_large_offsets(field.type))
    batch = pa.ipc.read_record_batch(
        pa.py_buffer(bytes.fromhex(default)), pa.schema({"value": with_large_offsets(field.type)})
    )
    return batch.column(0).take(pa.repeat(0, rows))


def with_large_offsets(dtype: pa.DataType) -> pa.DataType:
    """The type that `reshape_column` gives for `dtype`: nullable, bare, and not limited to 2 GB an array."""
    if shape(dtype) == "leaf":
        return _LARGE.get(dtype.id, dtype)
    inner = [pa.field(field.name, with_large_offsets(field.type)) for field in children(dtype)]
    return pa.large_list(inner[0].type) if is_list(dtype) else with_children(dtype, inner)


def relabel(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """The same buffers under other names, ids and nullability. `values` must not be a slice."""
    if shape(dtype) == "leaf":
        return values
    if types.is_map(dtype):
        entries = [relabel(values.values, dtype.field(0).type)]
        return pa.Array.from_buffers(dtype, len(values), values.buffers()[:2], children=entries)
    parts = [values.values] if shape(dtype) == "list" else [values.field(i) for i in range(dtype.num_fields)]
    inner = [relabel(part, field.type) for part, field in zip(parts, children(dtype), strict=True)]
    if types.is_struct(dtype):
        inner = [_member(part, field, values.null_count) for part, field in zip(inner, dtype, strict=True)]
    return pa.Array.from_buffers(dtype, len(values), values.buffers()[: dtype.num_buffers], children=inner)


def _member(values: pa.Array, field: pa.Field, null_structs: int) -> pa.Array:
    """Older Arrow refuses to write a NOT NULL member that is null, even where its whole struct is."""
    if field.nullable or shape(field.type) != "leaf" or not 0 < values.null_count == null_structs:
        return values
    return pa.Array.from_buffers(
        values.type, len(values), [None, *values.buffers()[1:]], offset=values.offset
    )


def _reshape(values: pa.Array, wanted: pa.Field, match: Matcher, path: str) -> pa.Array:
    if isinstance(values, pa.ExtensionArray):
        return _reshape(values.storage, wanted, match, path)
    if types.is_dictionary(values.type):
        return _reshape(_decoded(values.dictionary, values.indices), wanted, match, path)
    if types.is_run_end_encoded(values.type):
        runs = pa.RunEndEncodedArray.from_arrays(values.run_ends, pa.arange(0, len(values.run_ends)))
        indices = pc.run_end_decode(runs.slice(values.offset, len(values)))
        return _reshape(_decoded(values.values, indices), wanted, match, path)
    if types.is_null(values.type) or types.is_null(wanted.type):
        return pa.nulls(len(values), with_large_offsets(wanted.type))
    if shape(values.type) != shape(wanted.type):
        raise _mismatch(values, wanted, path)
    if match is by_stored_field and types.is_integer(values.type) and annotation(wanted, SPELLS_INTEGERS):
        values = values.cast(pa.large_string())
    if match is by_name and (values.type, wanted.type) == (pa.int8(), pa.bool_()):
        values = values.cast(pa.bool_())  # The storage of `arrow.bool8`.
    if shape(wanted.type) == "leaf":
        return _cast(values, wanted, path)

    if annotation(wanted, OPAQUE) and "typed_value" in values.type.names:
        raise UnsupportedError(
            f"a file has the variant {path!r} shredded into typed columns, which cannot be read. "
            "Select the other columns, or rewrite the table with shredding turned off."
        )
    absent = values.is_null() if values.null_count else None
    if wanted.type == pa.struct([]):  # With no field to tell its length.
        return pc.if_else(values.is_valid(), pa.scalar({}, wanted.type), pa.scalar(None, wanted.type))
    if types.is_struct(wanted.type):
        fields = []
        for field in wanted.type:
            index = match(field, list(values.type))
            if index is not None:
                fields.append(_reshape(_field(values, index), field, match, f"{path}.{field.name}"))
            else:
                is_from_file = match is by_stored_field
                fields.append(absent_values(field if is_from_file else field.remove_metadata(), len(values)))
        return pa.StructArray.from_arrays(fields, names=wanted.type.names, mask=absent)

    if types.is_map(wanted.type):
        # Not `view`, which loses the offset of run-end encoded values.
        as_list, buffers = pa.list_(values.type.field(0)), values.buffers()[:2]
        values = pa.Array.from_buffers(
            as_list, len(values), buffers, offset=values.offset, children=[values.values]
        )
    lengths = pc.list_value_length(values).fill_null(0).cast(pa.int64())
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths)])
    items = values.flatten()
    if types.is_map(wanted.type):
        keys = _reshape(items.field(0), wanted.type.key_field, match, f"{path}.key")
        mapped = _reshape(items.field(1), wanted.type.item_field, match, f"{path}.value")
        return pa.MapArray.from_arrays(offsets.cast(pa.int32()), keys, mapped, mask=absent)
    items = _reshape(items, wanted.type.value_field, match, f"{path}.element")
    return pa.LargeListArray.from_arrays(offsets, items, mask=absent)


def _decoded(values: pa.Array, indices: pa.Array) -> pa.Array:
    """Arrow cannot take from views of text or bytes."""
    is_view = types.is_string_view(values.type) or types.is_binary_view(values.type)
    return (values.cast(with_large_offsets(storable(values.type))) if is_view else values).take(indices)


def _field(structs: pa.Array, index: int) -> pa.Array:
    """Null where its struct is. Runs have no validity of their own to say so."""
    if types.is_run_end_encoded(structs.type.field(index).type):
        return structs.field(index)
    return pc.struct_field(structs, [index])


def _cast(values: pa.Array, wanted: pa.Field, path: str) -> pa.Array:
    target = with_large_offsets(wanted.type)
    if values.type == target:
        return values
    if not _convertible(storable(values.type), storable(wanted.type)):
        raise _mismatch(values, wanted, path)
    try:
        if types.is_integer(values.type) and types.is_decimal(target):
            values = values.cast(pa.decimal128(20, 0))
        if isinstance(target, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(target, values.cast(target.storage_type))
        return values.cast(target)
    except pa.ArrowInvalid as error:
        hint = "Round or cast it first"
        if types.is_timestamp(target):
            hint = f"Cast it first, as in pl.col({path!r}).dt.cast_time_unit('us')"
        raise SchemaError(
            f"column {path!r} holds {values.type} values that {type_name(wanted.type)} cannot keep exactly "
            f"({error}). {hint}."
        ) from error


def _convertible(held: pa.DataType, wanted: pa.DataType) -> bool:
    # Writers leave out Parquet's annotations for text, small integers and zones. The cast checks the values.
    families = (types.is_integer, types.is_timestamp, types.is_decimal)
    return (
        widens(held, wanted)
        or any(family(held) and family(wanted) for family in families)
        or (held, wanted) == (pa.binary(), pa.string())
        or (held == pa.float64() and types.is_integer(wanted))  # pandas' integers with a missing value.
    )


def _mismatch(values: pa.Array, wanted: pa.Field, path: str) -> SchemaError:
    return SchemaError(
        f"column {path!r} holds {type_name(storable(values.type))}, not {type_name(wanted.type)}."
    )
