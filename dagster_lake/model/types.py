"""Which Arrow types a table stores, and which of them widen to which."""

import re
from collections.abc import Iterable, Mapping

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import SchemaError, UnsupportedError, unsupported

# How many decimal digits each integer type needs, as the formats count them.
_DIGITS = {pa.int8(): 10, pa.int16(): 10, pa.int32(): 10, pa.int64(): 20}

_SHAPES = {
    pa.struct([]).id: "struct",
    pa.map_(pa.int8(), pa.int8()).id: "map",
    pa.list_(pa.int8(), 1).id: "list",
    **{kind(pa.int8()).id: "list" for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)},
}

_STORED_AS = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.date64(): pa.date32(),
}

_PLAIN_EXTENSIONS = {"arrow.json", "arrow.uuid", "geoarrow.wkb", "geoarrow.wkt", "ogc.wkb"}
"""Those whose values are whole without their type."""
_WAYS_OUT = {
    "pandas.period": "Convert it with `dt.to_timestamp()` or `astype('string')`",
    "pandas.interval": "Convert it with `astype('string')`, or give its two ends as columns",
    "arrow.fixed_shape_tensor": "Give it as nested lists, or as its flat `storage`",
}


def is_list(dtype: pa.DataType) -> bool:
    return shape(dtype) == "list"


def children(dtype: pa.DataType) -> list[pa.Field]:
    """The fields directly inside a struct, a list or a map."""
    if types.is_struct(dtype):
        return list(dtype)
    if types.is_map(dtype):
        return [dtype.key_field, dtype.item_field]
    return [dtype.value_field] if is_list(dtype) else []


def with_children(dtype: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    if types.is_struct(dtype):
        return pa.struct(fields)
    if types.is_map(dtype):
        return pa.map_(fields[0].with_name("key").with_nullable(False), fields[1].with_name("value"))
    return pa.list_(fields[0].with_name("element")) if is_list(dtype) else dtype


def shape(dtype: pa.DataType) -> str:
    return _SHAPES.get(dtype.id, "leaf")


def storable(dtype: pa.DataType) -> pa.DataType:
    """The type under which a table keeps values of `dtype`."""
    if types.is_dictionary(dtype):
        return storable(dtype.value_type)
    if isinstance(dtype, pa.BaseExtensionType):
        return storable(dtype.storage_type)
    if shape(dtype) != "leaf":
        return with_children(dtype, [pa.field(f.name, storable(f.type), f.nullable) for f in children(dtype)])
    if types.is_timestamp(dtype):
        return pa.timestamp("us", "UTC" if dtype.tz else None)
    if types.is_time(dtype):
        return pa.time64("us")
    if types.is_fixed_size_binary(dtype):
        return pa.binary()
    if types.is_decimal(dtype) and dtype.precision <= 38:
        return pa.decimal128(dtype.precision, dtype.scale)
    return _STORED_AS.get(dtype, dtype)


def accepted(field: pa.Field, path: str) -> pa.Field:
    """A field of a user's frame or schema as a table keeps it, unless its values would lose their meaning."""
    dtype, notes = field.type, field.metadata or {}
    # An extension type that is not registered in this process survives only as metadata.
    extension = notes.get(b"ARROW:extension:name", b"").decode()
    if isinstance(dtype, pa.BaseExtensionType):
        extension = dtype.extension_name
    is_vector = isinstance(dtype, pa.FixedShapeTensorType) and len(dtype.shape) == 1
    if extension == "arrow.bool8":
        dtype = pa.bool_()
    elif extension and extension not in _PLAIN_EXTENSIONS and not is_vector:
        raise SchemaError(
            f"column {path!r} has the extension type {extension}, whose meaning a table cannot keep. "
            f"{_WAYS_OUT.get(extension, 'Convert it to a plain type, or give its `storage`')}."
        )
    elif isinstance(dtype, pa.BaseExtensionType):
        dtype = accepted(pa.field("", dtype.storage_type), path).type
    elif types.is_dictionary(dtype) or types.is_run_end_encoded(dtype):
        dtype = accepted(pa.field("", dtype.value_type), path).type
    elif shape(dtype) != "leaf":
        named = children(with_children(dtype, children(dtype)))
        dtype = with_children(dtype, [accepted(each, f"{path}.{each.name}") for each in named])
    elif types.is_decimal(dtype):
        # Arrow alone allows a scale below zero or above the precision.
        scale = max(dtype.scale, 0)
        if (precision := max(dtype.precision - dtype.scale, 0) + scale) > 38:
            raise no_such_type(path, dtype, "a table")
        dtype = pa.decimal128(precision, scale)
    elif types.is_union(dtype) or types.is_interval(dtype):
        raise no_such_type(path, dtype, "a table")
    return pa.field(field.name, storable(dtype), field.nullable)


def widens(narrow: pa.DataType, wide: pa.DataType) -> bool:
    """Whether every value of the storable leaf type `narrow` is also a value of `wide`."""
    if narrow == wide or types.is_null(narrow):
        return True
    if types.is_integer(narrow):
        if types.is_decimal(wide):
            return wide.precision - wide.scale >= _DIGITS[narrow]
        if types.is_integer(wide):
            return wide.bit_width > narrow.bit_width
        return wide == pa.float64() and narrow.bit_width <= 32
    if types.is_decimal(narrow) and types.is_decimal(wide):
        return wide.scale >= narrow.scale and wide.precision - wide.scale >= narrow.precision - narrow.scale
    return (narrow, wide) in {(pa.float32(), pa.float64()), (pa.date32(), pa.timestamp("us"))}


def parse_primitive(text: str, known: Mapping[str, pa.DataType]) -> pa.DataType:
    """A type by its name in a format's schema."""
    if decimal := re.fullmatch(r"decimal\(\s*(\d+)\s*,\s*(\d+)\s*\)", text):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    if text not in known:
        raise unsupported(f"a column of type {text!r}", "read")
    return known[text]


def no_such_type(column: str, dtype: pa.DataType, format_name: str) -> UnsupportedError:
    return UnsupportedError(
        f"column {column!r} is {type_name(dtype)}, a type that {format_name} does not have. "
        "Cast it to a number or to text."
    )


def type_name(dtype: pa.DataType) -> str:
    """A type as messages and the UI show it."""
    inner = children(dtype)
    if types.is_struct(dtype):
        return f"struct<{', '.join(f'{f.name}: {type_name(f.type)}' for f in inner)}>"
    if inner:
        return f"{shape(dtype)}<{', '.join(type_name(f.type) for f in inner)}>"
    return {pa.float32(): "float32", pa.float64(): "float64", pa.date32(): "date"}.get(dtype, str(dtype))


def decoded_width(fields: Iterable[pa.Field]) -> int:
    """A guess at the bytes that a row takes in memory."""
    is_fixed = pa.types.is_primitive, pa.types.is_decimal
    return sum(
        -(-each.type.bit_width // 8) if any(test(each.type) for test in is_fixed) else 32 for each in fields
    )
