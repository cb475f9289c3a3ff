"""Users' conditions and values, given as Polars expressions or SQL text."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, product

import polars as pl
from polars.exceptions import InvalidOperationError, PolarsError
from polars.io.plugins import register_io_source

from dagster_lake.model.errors import InputError
from dagster_lake.model.filters.expressions import is_row_wise

Where = pl.Expr | str

_PROBE = "_lake_probe"
_STAND_INS = (pl.String(), pl.Float64(), pl.Boolean(), pl.Datetime(), pl.List(pl.String), pl.Binary())
_MOST_TRIES = len(_STAND_INS) ** 4


def condition(where: Where, schema: pl.Schema) -> pl.Expr:
    """A checked expression that judges each row by itself, so that files can be judged apart."""
    if not isinstance(where, pl.Expr | str):
        raise InputError(f"a condition is a Polars expression or SQL text, not {type(where).__name__}.")
    try:
        return _checked(where, schema)
    except InputError:
        if (expression := _over_untyped_columns(where, schema)) is None:
            raise
        return expression


def _over_untyped_columns(where: Where, schema: pl.Schema) -> pl.Expr | None:
    """A column of only nulls has no type, so it may take any with which the condition makes sense."""
    try:
        names = list(
            dict.fromkeys((pl.sql_expr(where) if isinstance(where, str) else where).meta.root_names())
        )
    except PolarsError:
        return None
    if not (untyped := [name for name in names if schema.get(name) == pl.Null]):
        return None
    for choice in islice(product(_STAND_INS, repeat=len(untyped)), _MOST_TRIES):
        dtypes = dict(zip(untyped, choice, strict=True))
        with suppress(InputError):
            judge = partial(_judged, _checked(where, pl.Schema({**schema, **dtypes})), dtypes)
            return pl.struct(names).map_batches(judge, pl.Boolean, is_elementwise=True)
    return None


def _judged(expression: pl.Expr, dtypes: dict[str, pl.DataType], rows: pl.Series) -> pl.Series:
    nulls = (pl.lit(None, dtype).alias(name) for name, dtype in dtypes.items())
    return rows.struct.unnest().with_columns(nulls).select(expression).to_series()


def _checked(where: Where, schema: pl.Schema) -> pl.Expr:
    try:
        expression = _parse(where, schema) if isinstance(where, str) else where
        result = pl.DataFrame(schema=schema).select(expression).schema
    except PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"the condition `{where}` cannot be evaluated: {cause}") from error
    if result.dtypes() != [pl.Boolean]:
        raise InputError(f"the condition `{where}` gives {result.dtypes()}. Make it one true or false value.")
    require_row_wise(expression, schema)
    return expression


def require_row_wise(expression: pl.Expr, schema: pl.Schema) -> None:
    if not is_row_wise(expression, schema):
        raise InputError(
            f"`{expression}` may depend on other rows than its own. Compute aggregates first and pass them "
            "as values, give `is_in` a list, and mark Python functions with `is_elementwise=True`."
        )


def _parse(text: str, schema: pl.Schema) -> pl.Expr:
    expression = pl.sql_expr(text)
    try:
        pl.DataFrame(schema=schema).select(expression)
    except InvalidOperationError:
        return _parse_with_schema(text, schema)
    return expression


def _parse_with_schema(text: str, schema: pl.Schema) -> pl.Expr:
    """Only a whole query knows that in `day > '2024-01-01'` the text is a date: take the filter from one."""
    pushed: list[pl.Expr | None] = []

    def source(_: object, predicate: pl.Expr | None, *__: object) -> Iterator[pl.DataFrame]:
        pushed.append(predicate)
        yield from ()

    probe = register_io_source(source, schema={**schema, _PROBE: pl.Boolean()})
    # Comparing with a column keeps the optimizer from splitting the condition or folding it away.
    probe.sql(f"SELECT * FROM self WHERE ({text}\n) = {_PROBE}").collect()
    sides = pushed[0].meta.pop() if pushed and pushed[0] is not None else []
    wanted = [side for side in sides if _PROBE not in side.meta.root_names()]
    if len(wanted) != 1:
        raise InputError(f"the condition `{text}` cannot be evaluated row by row. Give a Polars expression.")
    return wanted[0]
