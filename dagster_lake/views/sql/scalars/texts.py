"""The functions of texts. Positions count characters, from 1."""

from collections.abc import Callable

import polars as pl

from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.signatures import Fixed, Function, fixed, typed
from dagster_lake.views.sql.scalars.types import BIGINT, BOOLEAN, TEXT
from dagster_lake.views.sql.scalars.values import Value, checked, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError

_SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_LONGEST_TEXT = 2**32 - 1


def lower(x: pl.Expr) -> pl.Expr:
    """DuckDB maps a letter to one letter, wherever it stands."""
    return x.str.replace_many({"Σ": "σ", "İ": "i"}).str.to_lowercase()  # noqa: RUF001


def _upper(x: pl.Expr) -> pl.Expr:
    x, letter = x.str.replace_all("ß", "ẞ", literal=True), pl.element()
    whole, alone = x.str.to_uppercase(), letter.str.to_uppercase()
    letters = pl.when(whole.str.len_chars() != x.str.len_chars()).then(x).str.split("")
    one_by_one = letters.list.eval(pl.when(alone.str.len_chars() == 1).then(alone).otherwise(letter))
    return pl.coalesce(one_by_one.list.join(""), whole)


def length(x: pl.Expr) -> pl.Expr:
    return x.str.len_chars().cast(BIGINT, strict=False)


def _at_least(low: int, x: pl.Expr) -> pl.Expr:
    return x.clip(lower_bound=low)


def between_offsets(x: pl.Expr, start: pl.Expr, end: pl.Expr) -> pl.Expr:
    start, end = start.clip(0, _LONGEST_TEXT), end.clip(0, _LONGEST_TEXT)
    return pl.when(end.is_not_null()).then(x.str.slice(start, _at_least(0, end - start)))


def _substring(x: pl.Expr, start: pl.Expr, count: pl.Expr | None = None) -> pl.Expr:
    """A negative start counts from the end, and a negative count goes backwards."""
    offset = pl.when(start < 0).then(length(x) + start).otherwise(start - 1)
    if count is None:
        return x.str.slice(_at_least(0, offset))
    return between_offsets(x, offset + count.clip(upper_bound=0), offset + _at_least(0, count))


def _left(x: pl.Expr, count: pl.Expr) -> pl.Expr:
    return x.str.head(count)


def _position(x: pl.Expr, part: pl.Expr) -> pl.Expr:
    x = pl.when(part.is_not_null()).then(x)  # `splitn` would not repeat a constant for each row.
    before = x.str.splitn(part, 2).struct.field("field_0")
    return (
        pl.when(part == "")
        .then(length(x) * 0 + 1)
        .otherwise((length(before) + 1) * x.str.contains(part, literal=True))
    )


def split(x: pl.Expr, separator: pl.Expr) -> pl.Expr:
    return (
        pl.when((x == "") | (separator.is_null() & x.is_not_null()))
        .then(pl.concat_list(x))
        .otherwise(x.str.split(separator))
    )


def _split_part(x: pl.Expr, separator: pl.Expr, at: pl.Expr) -> pl.Expr:
    part = x.str.split(separator).list.get(at - (at > 0).cast(BIGINT, strict=False), null_on_oob=True)
    is_given = x.is_not_null() & separator.is_not_null() & at.is_not_null()
    return pl.when(is_given).then(pl.when(at != 0).then(part).fill_null(""))


def _replace(x: pl.Expr, old: pl.Expr, new: pl.Expr) -> pl.Expr:
    x = pl.when(new.is_not_null()).then(x)  # Also since `join` would not repeat a constant for each row.
    return pl.when(old == "").then(x).otherwise(x.str.split(old).list.join(new))


def _repeat(x: pl.Expr, times: pl.Expr) -> pl.Expr:
    return pl.when(x.is_not_null()).then(x.repeat_by(_at_least(0, times)).list.join(""))


def _padded(x: pl.Expr, size: pl.Expr, fill: str, *, at_start: bool) -> pl.Expr:
    size = _at_least(0, size)
    if not fill:
        return checked(x.str.head(size), length(x) < size, "there is nothing to pad with")
    padding = pl.lit("").str.pad_end(_at_least(0, size - length(x)), ".")
    padding = padding.str.replace_all(".", fill, literal=True).str.head(_at_least(0, size - length(x)))
    return (padding + x if at_start else x + padding).str.head(size)


def _trimming(strip: Callable[[pl.Expr, pl.Expr], pl.Expr]) -> Function:
    def compute(x: pl.Expr, characters: pl.Expr | None = None) -> pl.Expr:
        return (
            strip(x, pl.lit(_SPACES))
            if characters is None
            else pl.when(characters.is_not_null()).then(strip(x, characters))
        )

    return typed(TEXT, [TEXT, TEXT], compute)


def _translate(x: pl.Expr, old: str, new: str) -> pl.Expr:
    pairs = {letter: new[at : at + 1] for at, letter in reversed(list(enumerate(old)))}
    return x.str.replace_many(pairs) if pairs else x


def joined(*parts: Value, separator: str = "", skips_nulls: bool = True) -> Value:
    texts = [cast(each, TEXT).expr for each in parts]
    return Value(pl.concat_str(texts, separator=separator, ignore_nulls=skips_nulls), TEXT)


def _concatenated(first: Value, *others: Value) -> Value:
    return joined(first, *others)


def _joined_by(separator: Value, first: Value, *others: Value) -> Value:
    text = fixed(separator, TEXT)
    return constant(None, TEXT) if text is None else joined(first, *others, separator=text)


def _character(code: Value) -> Value:
    number = fixed(code, BIGINT)
    if number is not None and not (0 <= number < 0xD800 or 0xE000 <= number <= 0x10FFFF):
        raise MistakeError(f"no character has the number {number}.")
    return constant(None if number is None else chr(number), TEXT)


_OF_ANY_VALUES: dict[str, Function] = {"concat": _concatenated, "concat_ws": _joined_by, "chr": _character}
TEXTS: dict[str, Function] = {
    **dict.fromkeys(("lower", "lcase"), typed(TEXT, [TEXT], lower)),
    **dict.fromkeys(("upper", "ucase"), typed(TEXT, [TEXT], _upper)),
    **dict.fromkeys(("char_length", "character_length"), typed(BIGINT, [TEXT], length)),
    "strlen": typed(BIGINT, [TEXT], lambda x: x.str.len_bytes()),
    **dict.fromkeys(("substring", "substr"), typed(TEXT, [TEXT, BIGINT, BIGINT], _substring)),
    "left": typed(TEXT, [TEXT, BIGINT], _left),
    "right": typed(TEXT, [TEXT, BIGINT], lambda x, count: x.str.tail(count)),
    **dict.fromkeys(("strpos", "instr", "position"), typed(BIGINT, [TEXT, TEXT], _position)),
    **dict.fromkeys(
        ("starts_with", "prefix"), typed(BOOLEAN, [TEXT, TEXT], lambda x, part: x.str.starts_with(part))
    ),
    **dict.fromkeys(
        ("ends_with", "suffix"), typed(BOOLEAN, [TEXT, TEXT], lambda x, part: x.str.ends_with(part))
    ),
    **dict.fromkeys(
        ("string_split", "str_split", "string_to_array", "split"), typed(pl.List(TEXT), [TEXT, TEXT], split)
    ),
    "split_part": typed(TEXT, [TEXT, TEXT, BIGINT], _split_part),
    "replace": typed(TEXT, [TEXT] * 3, _replace),
    "translate": typed(TEXT, [TEXT, Fixed(TEXT), Fixed(TEXT)], _translate),
    "repeat": typed(TEXT, [TEXT, BIGINT], _repeat),
    "reverse": typed(TEXT, [TEXT], lambda x: x.str.reverse()),
    "lpad": typed(
        TEXT, [TEXT, BIGINT, Fixed(TEXT)], lambda x, size, fill: _padded(x, size, fill, at_start=True)
    ),
    "rpad": typed(
        TEXT, [TEXT, BIGINT, Fixed(TEXT)], lambda x, size, fill: _padded(x, size, fill, at_start=False)
    ),
    "trim": _trimming(lambda x, characters: x.str.strip_chars(characters)),
    "ltrim": _trimming(lambda x, characters: x.str.strip_chars_start(characters)),
    "rtrim": _trimming(lambda x, characters: x.str.strip_chars_end(characters)),
    **_OF_ANY_VALUES,
}
