"""A Polars expression with the type that DuckDB would give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.views.plan.trees import shown
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax

_FAILURE, _END = "<lake>", "</lake>"
_STRICT_CAST = b"\xa6Strict"
"""As Polars serializes it."""


class FailureError(MistakeError):
    """A constant cannot be computed."""


@dataclass(frozen=True, eq=False)
class Value:
    expr: pl.Expr
    dtype: pl.DataType
    is_constant: bool = False
    constant: Any = None
    """For a date or a time, its number."""
    is_literal: bool = False
    """A whole number or a text as it was typed, which takes the type of what it meets."""
    is_elapsed: bool = False
    """The time between two timestamps, which has fewer than 24 hours beside its days."""

    @property
    def may_fail(self) -> bool:
        """Every check is a strict cast, and no other cast is strict."""
        return _STRICT_CAST in self.expr.meta.serialize()

    def only(self, where: pl.Expr) -> "Value":
        """Null in the other rows."""
        return Value(pl.when(where).then(self.expr), self.dtype, is_elapsed=self.is_elapsed)


def constant(value: Any, dtype: pl.DataType, *, is_literal: bool = False) -> Value:
    if dtype.is_temporal():
        ticks = pl.lit(value, pl.Int32 if dtype == pl.Date else pl.Int64)
        return Value(ticks.cast(dtype, strict=False), dtype, True, value)
    return Value(pl.lit(value, dtype), dtype, True, value, is_literal)


NULL, TRUE = constant(None, pl.Null()), constant(True, pl.Boolean())


def folded(value: Value) -> Value:
    """It must use no column."""
    if value.is_constant:
        return value
    if value.dtype == pl.List:  # It can be long, and nothing needs its members.
        return Value(value.expr, value.dtype, True, ...)
    try:
        series = pl.select(value.expr).to_series()
    except PolarsError as error:
        raise FailureError(f"{_cause(error)}.") from None
    if value.dtype.is_nested():
        return Value(value.expr, value.dtype, True, series.to_physical().to_list()[0])
    return constant((series.to_physical() if value.dtype.is_temporal() else series)[0], value.dtype)


def checked(result: pl.Expr, fails: pl.Expr, message: str, culprit: pl.Expr | None = None) -> pl.Expr:
    """It raises an error in a row where `fails` is true. `culprit` is a text to show before the message."""
    text = pl.lit(f"{_FAILURE}{message}{_END}")
    if culprit is not None:
        text = pl.lit(f"{_FAILURE}'") + culprit.str.head(60) + pl.lit(f"' {message}{_END}")
    return pl.when(pl.when(fails).then(text).cast(pl.Int8).is_null()).then(result)


class Failures:
    """Where in the text each check is. An expression cannot tell, or a comment would change the plan."""

    def __init__(self) -> None:
        self._steps: list[tuple[Syntax, Value, Sequence[Value]]] = []

    def note(self, node: Syntax, result: Value, operands: Sequence[Value]) -> None:
        self._steps.append((node, result, operands))

    def mistake(self, error: PolarsError) -> MistakeError:
        """With the place of the check, if only one gives its message."""
        cause = _cause(error)
        ending = (cause.rpartition("' ")[2] + _END).encode()

        def count(value: Value) -> int:
            return value.expr.meta.serialize().count(ending)

        places = [
            node for node, result, operands in self._steps if count(result) and not any(map(count, operands))
        ]
        return MistakeError(f"{cause}.", places[0] if len(places) == 1 else None)


def _cause(error: PolarsError) -> str:
    text = str(error).partition("\n\nThis error occurred")[0]
    if _FAILURE in text:
        return text.partition(_FAILURE)[2].partition(_END)[0]
    is_overflow = "overflow" in text or text.startswith(("conversion from", "casting from"))
    told = shown(text.splitlines()[0])
    return f"a number does not fit its type ({told}). Cast to a wider type first" if is_overflow else told
