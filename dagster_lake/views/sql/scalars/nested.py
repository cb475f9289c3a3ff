"""Lists and structs, and the functions that take a text as they take a list."""

from collections.abc import Mapping

import polars as pl

from dagster_lake.views.sql.scalars import texts
from dagster_lake.views.sql.scalars.casts import alike, cast
from dagster_lake.views.sql.scalars.comparisons import comparable
from dagster_lake.views.sql.scalars.signatures import Function, fixed, implicit
from dagster_lake.views.sql.scalars.types import BIGINT, BOOLEAN, DOUBLE, MONTHS, TEXT, inner_type, type_name
from dagster_lake.views.sql.scalars.units import TICKS_IN
from dagster_lake.views.sql.scalars.values import Value, checked, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError, nearest, refused

LONGEST_SERIES = 10_000_000


def member_type(value: Value) -> pl.DataType:
    if value.dtype != pl.List:
        raise MistakeError(f"here is a {type_name(value.dtype)} where a list is needed.")
    return inner_type(value.dtype)


def listed(*members: Value) -> Value:
    if not members:
        return Value(pl.lit([], pl.List(pl.Null)), pl.List(pl.Null), True, [])
    members = tuple(alike(members))
    return Value(pl.list(each.expr for each in members), pl.List(members[0].dtype))


def packed(fields: Mapping[str, Value]) -> Value:
    dtype = pl.Struct({name: each.dtype for name, each in fields.items()})
    return Value(pl.struct(each.expr.alias(name) for name, each in fields.items()), dtype)


def field_of(value: Value, name: str) -> Value:
    if not isinstance(value.dtype, pl.Struct) or value.dtype == MONTHS:
        raise MistakeError(f"a {type_name(value.dtype)} has no field {name!r}.")
    fields = value.dtype.to_schema()
    for at, (own, dtype) in enumerate(pl.Schema(fields).items()):
        if own == name or (name not in fields and own.lower() == name.lower()):
            return Value(value.expr.struct[at], dtype)
    raise MistakeError(f"the struct has no field {name!r}. {nearest(name, fields)}".strip())


def member_of(value: Value, at: Value) -> Value:
    if value.dtype == pl.Struct:
        return field_of(value, fixed(at, TEXT) or "")
    index = implicit(at, BIGINT).expr
    if value.dtype == TEXT:
        return sliced(value, at, at)
    dtype, index = (
        member_type(value),
        pl.when(index != 0).then(index - (index > 0).cast(BIGINT, strict=False)),
    )
    return Value(value.expr.list.get(index, null_on_oob=True), dtype)


def sliced(value: Value, first: Value, last: Value) -> Value:
    size, first_at, last_at = _length(value).expr, implicit(first, BIGINT).expr, implicit(last, BIGINT).expr
    start = pl.when(first_at < 0).then(size + first_at).otherwise(first_at - 1).clip(lower_bound=0)
    end = pl.when(last_at < 0).then(size + last_at + 1).otherwise(last_at)
    if value.dtype != pl.List:
        return Value(texts.between_offsets(implicit(value, TEXT).expr, start, end), TEXT)
    count = (end - start).clip(lower_bound=0)
    return Value(value.expr.list.slice(start.fill_null(0), count.fill_null(0)), value.dtype).only(
        count.is_not_null()
    )


def concatenated(left: Value, right: Value) -> Value:
    if pl.List not in (left.dtype, right.dtype):
        return texts.joined(left, right, skips_nulls=False)
    left, right = alike([left, right])
    return Value(pl.concat_list(left.expr, right.expr), left.dtype)


def _length(value: Value) -> Value:
    if value.dtype == pl.List:
        return Value(value.expr.list.len().cast(BIGINT, strict=False), BIGINT)
    return Value(texts.length(implicit(value, TEXT).expr), BIGINT)


def contains(whole: Value, part: Value) -> Value:
    if whole.dtype != pl.List:
        return Value(
            implicit(whole, TEXT).expr.str.contains(implicit(part, TEXT).expr, literal=True), BOOLEAN
        )
    part = comparable(alike([part, Value(pl.element(), member_type(whole))]))[0]
    found = cast(whole, pl.List(part.dtype)).expr.list.contains(part.expr, nulls_equal=False)
    return Value(found, BOOLEAN).only(part.expr.is_not_null())


def _as_text(value: Value, separator: Value) -> Value:
    member_type(value)
    x, between = cast(value, pl.List(TEXT)).expr.list, fixed(separator, TEXT)
    if between is None:
        return constant(None, TEXT)
    return Value(x.join(between), TEXT).only((x.len() == 0) | (x.drop_nulls().list.len() > 0))


def _sorted(value: Value) -> Value:
    if member_type(value).is_nested():
        raise refused(f"sorting {type_name(value.dtype)}")
    return Value(value.expr.list.sort(nulls_last=True), value.dtype)


def series(*arguments: Value, has_end: bool) -> Value:
    """Whole numbers, or timestamps by an interval."""
    if len(arguments) == 3 and arguments[0].dtype in (pl.Date, pl.Datetime):
        return _moments(*arguments, has_end=has_end)
    if not 1 <= len(arguments) <= 3:
        raise MistakeError("a series takes a start, an end and a step.")
    numbers = [implicit(each, BIGINT).expr for each in arguments]
    start, end, step = [*[pl.lit(0, BIGINT)] * (len(numbers) == 1), *numbers, pl.lit(1, BIGINT)][:3]
    end += step.sign() * int(has_end)
    return Value(pl.int_ranges(start, _within_limit(start, end, step), step), pl.List(BIGINT))


def _within_limit(start: pl.Expr, end: pl.Expr, step: pl.Expr) -> pl.Expr:
    low, high = (each.to_physical().cast(DOUBLE, strict=False) for each in (start, end))
    is_long = (step == 0) | ((high - low) / step > LONGEST_SERIES)
    return checked(end, is_long, f"a series has over {LONGEST_SERIES:,} values. Give it a larger step")


def _moments(start: Value, end: Value, step: Value, *, has_end: bool) -> Value:
    dtype = start.dtype if start.dtype == pl.Datetime else pl.Datetime("us")
    parts = cast(step, MONTHS)
    months, ticks = parts.constant.values() if parts.is_constant and parts.constant else (0, 0)
    if bool(months) == bool(ticks) or months + ticks < 0:
        raise refused(
            "this step of a series", None, "Give a positive constant of months, or of days and less"
        )
    first, last = cast(start, dtype).expr, cast(end, dtype).expr
    if months:  # DuckDB steps from the last value, so a day that one month lacks is lost for good.
        first = checked(first, first.dt.day() > 28, "a series of months must start by the 28th")
    last = _within_limit(first, last, pl.lit(ticks or months * 28 * TICKS_IN["day"]))
    every = f"{months}mo" if months else f"{ticks}us"
    return Value(pl.datetime_ranges(first, last, every, closed="both" if has_end else "left"), pl.List(dtype))


NESTED: dict[str, Function] = {
    **dict.fromkeys(("length", "len", "array_length"), _length),
    **dict.fromkeys(("contains", "list_contains", "array_contains", "list_has", "array_has"), contains),
    **dict.fromkeys(("list_extract", "list_element", "array_extract", "struct_extract"), member_of),
    **dict.fromkeys(("list_slice", "array_slice"), sliced),
    **dict.fromkeys(("list_sort", "array_sort"), _sorted),
    **dict.fromkeys(("list_value", "list_pack"), listed),
    "array_to_string": _as_text,
    "range": lambda *arguments: series(*arguments, has_end=False),
    "generate_series": lambda *arguments: series(*arguments, has_end=True),
}
