"""LIKE and regular expressions. DuckDB's are RE2's, and Polars' are Rust's."""

import re

import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.views.sql.scalars.signatures import Fixed, Function, fixed, implicit, typed
from dagster_lake.views.sql.scalars.texts import lower
from dagster_lake.views.sql.scalars.types import BIGINT, BOOLEAN, TEXT
from dagster_lake.views.sql.scalars.values import Value, constant
from dagster_lake.views.sql.syntax.mistakes import MistakeError, refused

_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t\n\f\r "}
"""In Rust these take in all of Unicode."""
_PARTS = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|.", re.DOTALL)
_IN_BRACKETS = re.compile(r"\[:\^?\w+:\]|\\.|.", re.DOTALL)


def like(text: Value, pattern: Value, escape: Value | None = None, *, in_any_case: bool) -> Value:
    x, pattern = implicit(text, TEXT).expr, implicit(pattern, TEXT)
    x, wanted = (lower(x), lower(pattern.expr)) if in_any_case else (x, pattern.expr)
    if not pattern.is_constant and escape is None:
        body = wanted.str.escape_regex().str.replace_many({"%": ".*", "_": "."})
        return Value(x.str.contains(pl.lit("(?s)^") + body + pl.lit("$")), BOOLEAN)
    mark = "" if escape is None else fixed(escape, TEXT)
    if fixed(pattern, TEXT) is None or mark is None:
        return constant(None, BOOLEAN)
    if len(mark) > 1:
        raise MistakeError("ESCAPE takes one character.")
    parts = re.findall(f"(?s){re.escape(mark)}.|." if mark else "(?s).", pl.select(wanted).item())
    if mark in parts:
        raise MistakeError("this pattern ends with its escape character. Double that.")
    if "_" not in parts and "%" not in parts[:-1]:
        start = "".join(each[-1] for each in parts if each != "%")
        return Value(x.str.starts_with(start) if "%" in parts else x == pl.lit(start), BOOLEAN)
    regex = "".join({"%": ".*", "_": "."}.get(each) or pl.escape_regex(each[-1]) for each in parts)
    return Value(x.str.contains(f"(?s)^{regex}$"), BOOLEAN)


def _translated(pattern: str, options: str, *, allowed: str = "") -> str:
    if unknown := set(options) - {*"cils", *allowed}:
        raise refused(f"the option {min(unknown)!r} of a regular expression here")
    body = pl.escape_regex(pattern) if "l" in options else "".join(map(_part, _PARTS.findall(pattern)))
    flags = "i" * (options.rfind("i") > options.rfind("c")) + "s" * ("s" in options)
    try:
        pl.select(pl.lit("").str.contains(body))
    except PolarsError as error:
        cause = str(error).partition("\n\n")[0].splitlines()[-1].removeprefix("error: ")
        raise MistakeError(f"the regular expression {pattern!r} cannot be read: {cause}.") from None
    return f"(?{flags}:{body})"


def _part(part: str) -> str:
    if part[0] == "[" and len(part) > 1:
        start = 1 + (part[1] == "^")
        inner = (
            f"\\{each}" if each in "[]&~" else _escape(each) for each in _IN_BRACKETS.findall(part[start:-1])
        )
        return part[:start] + "".join(inner).replace("--", r"-\-") + "]"
    return f"(?-u:{part})" if part in (r"\b", r"\B") else _escape(part)


def _escape(part: str) -> str:
    if part[0] == "\\" and (members := _CLASSES.get(part[1:].lower())):
        return f"[{'^' * part[1].isupper()}{members}]"
    return part[1] if part in (r"\<", r"\>") else part


def _extract(x: pl.Expr, pattern: str, group: int = 0, options: str = "") -> pl.Expr:
    if not 0 <= group <= 9:
        raise MistakeError("a group's number is between 0 and 9.")
    return pl.when(x.is_not_null()).then(x.str.extract(_translated(pattern, options), group).fill_null(""))


def _replace(x: pl.Expr, pattern: str, new: str, options: str = "") -> pl.Expr:
    regex = _translated(pattern, options, allowed="g")
    groups = pl.select(pl.lit("").str.extract_groups(f"({regex})").struct.unnest()).width

    def rewritten(found: re.Match[str]) -> str:
        if found[0] in ("$", "\\\\"):
            return "$$" if found[0] == "$" else "\\"
        if not found[0][1:].isdigit() or int(found[0][1]) >= groups:
            raise MistakeError(
                f"`{found[0]}` in the replacement is no group of the pattern. Double the backslash."
            )
        return f"${{{found[0][1]}}}"

    new = re.sub(r"\$|\\.?", rewritten, new)
    return x.str.replace_all(regex, new) if "g" in options else x.str.replace(regex, new)


_FIXED = Fixed(TEXT)
PATTERNS: dict[str, Function] = {
    "regexp_matches": typed(
        BOOLEAN,
        [TEXT, _FIXED, _FIXED],
        lambda x, pattern, options="": x.str.contains(_translated(pattern, options)),
    ),
    "regexp_full_match": typed(
        BOOLEAN,
        [TEXT, _FIXED, _FIXED],
        lambda x, pattern, options="": x.str.contains(f"^{_translated(pattern, options)}$"),
    ),
    "regexp_extract": typed(TEXT, [TEXT, _FIXED, Fixed(BIGINT), _FIXED], _extract),
    "regexp_replace": typed(TEXT, [TEXT, _FIXED, _FIXED, _FIXED], _replace),
}
